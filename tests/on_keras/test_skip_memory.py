from examples import skip_graph_keras


def test_the_example_trains_in_less_memory():
    losses, peaks = skip_graph_keras.main(steps=6, side=16, nodes=5)
    assert losses[-1] < losses[0]
    assert peaks["SkipGraph"] * 1.5 < peaks["plain loop"]
