import pytest
from simulation.cluster import Cluster
from support.processes import forked


@pytest.fixture
def on_nodes(tmp_path):
    """Calls a function with a `Cluster`, in a child whose clock and threads that takes over."""

    def play(scenario, nodes=2):
        def child():
            cluster = Cluster(tmp_path, nodes)
            try:
                scenario(cluster)
            except BaseException as error:
                error.add_note(
                    "\n".join(f"{node}: {line}" for node in cluster.every for line in node.lines[-12:])
                )
                raise

        forked(child)

    return play
