"""Wide tensors that never exist, because they are made and used a chunk of rows at a time.

A product that widens its rows, such as a language model's head, is written down and not run. So
are the ops that follow it and treat each row on its own. When one of them makes the rows narrow
again, the whole chain runs on one chunk after another. For y = f(x, W), with x in chunks xᵢ,

    yᵢ = f(xᵢ, W),    dxᵢ = ∂f/∂xᵢ · dyᵢ,    dW = Σᵢ ∂f/∂W · dyᵢ,

so the only change from plain code is the order of the sum in dW, and how a kernel rounds for
fewer rows.

`expression` is what has been written down. `program` turns it into steps on matrices, `passes` runs
those, and `choice` says which chains are worth it.
"""
