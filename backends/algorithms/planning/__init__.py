"""Choosing what a training step keeps, and what its backward pass makes again.

`graph` describes a step, `problem` finds the memory that no plan can change, `sweep` makes a
schedule for one budget, `search` picks the budget, and `planner` remembers plans between steps.
`allowances` adds the scratch memory that only a budget counts. `inference` counts a graph that has
no backward pass, and `fit` compares any count with a budget. Costs come from shapes, not clocks, so
the same step always gets the same plan.
"""
