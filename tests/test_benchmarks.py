"""The parts of the serving benchmark that decide whether its comparison is fair."""

import pytest
from benchmarks import tables
from benchmarks.apps.answering import Models
from benchmarks.apps.packing import pack, unpack
from benchmarks.peers import CUSTOM, GRPC, LITSERVE, REST
from benchmarks.results import Results, Timing
from benchmarks.servers import GMLAAS, IMPORTED
from benchmarks.victims import save_plain
from benchmarks.workloads import GRAPHS, IDS, LARGE, PAIRS, SMALL, WORKLOADS

import gmlaas
from gmlaas_server.inference.predictor import Predictor
from gmlaas_shared.datasets import stored_dataset


def test_the_peers_give_the_victims_labels_alone_and_batched(victim, link_victim, graph_victim, tmp_path):
    folders = {"node": victim, "link": link_victim, "graph": graph_victim}
    plain, bodies, expected = Models(save_plain(folders, tmp_path / "plain.pt")), {}, {}
    for name in (SMALL, IDS, PAIRS, GRAPHS):
        folder = folders[WORKLOADS[name].task]
        own = Predictor(gmlaas.load_model(folder), stored_dataset(folder))
        queries = WORKLOADS[name].queries(own.data, 4)
        bodies[name] = [unpack(pack(query.arrays())) for query in queries]
        expected[name] = [own.logits(query).argmax(1).tolist() for query in queries]
        assert [labels.tolist() for labels in plain.answer(bodies[name])] == expected[name]
    mixed = plain.answer([each[0] for each in bodies.values()])
    assert [labels.tolist() for labels in mixed] == [each[0] for each in expected.values()]


def timed(*rates, p99=1):
    return [Timing(requests=rate, seconds=1, p50_ms=1, p99_ms=p99, cpu_seconds=1) for rate in rates]


@pytest.mark.parametrize(("workload", "over_bare"), [(SMALL, ""), (LARGE, "1.20x")])
def test_gmlaas_is_compared_with_the_best_set_up_of_the_best_peer(workload, over_bare):
    results = Results(machine="", versions={}, datasets={}, rounds=1, seconds=1)
    results.cell(workload, 1, GMLAAS, "workers=1").rounds = timed(250, p99=3)
    results.cell(workload, 1, IMPORTED).rounds = timed(80)
    results.cell(workload, 0, tables.PYG).rounds = timed(300)
    results.cell(workload, 1, REST).rounds = timed(50, p99=2)
    results.cell(workload, 1, GRPC, "slow").rounds = timed(10, p99=5)
    results.cell(workload, 1, GRPC, "fast").rounds = timed(100, p99=5)
    results.cell(workload, 1, LITSERVE).rounds = timed(20, p99=5)
    results.cell(workload, 1, CUSTOM).rounds = timed(500)

    (row,) = tables.against_peers(results)
    assert (row["best peer"], row["throughput"], row["over the custom route"]) == (GRPC, "2.50x", "0.50x")
    assert (row["p99 ms"], row["lowest p99 of a peer"]) == ("3.00", "2.00")  # which is a slower peer's
    assert (row["imported model"], row["one worker's time over PyG's pass"]) == ("0.80x", over_bare)


def test_set_ups_stay_while_they_are_close_to_their_servers_fastest():
    results = Results(machine="", versions={}, datasets={}, rounds=3, seconds=1)
    setups = {"best": timed(100, 100), "close": timed(90, 80), "slow": timed(90, 50), "out": timed(200)}
    for setup, rounds in setups.items():
        results.cell(IDS, 1, REST, setup).rounds = rounds
    results.cell(IDS, 1, GRPC).rounds = timed(900, 900)

    assert [setup for setup in setups if results.in_the_running(IDS, 1, REST, setup)] == ["best", "close"]
