"""Tables of many graphs."""

import re

import pytest
import torch
from tests.shared.tables.sample import EDGES, NODES, split

from gmlaas import GmlaasError

ATOMS = "graph,id,label,f\nm2,a,toxic,1\nm1,a,safe,2\nm2,b,,3\nm1,b,safe,4\nm3,a,safe,5\nm4,a,,6\n"
BONDS = "graph,source,target\nm2,a,b\nm1,b,a\n"


def test_graphs_in_any_order_with_labels_on_their_nodes_or_in_a_table(load):
    unlabelled = re.sub(r",(label|toxic|safe|),(?=\w$)", ",", ATOMS, flags=re.MULTILINE)
    table = "id,label,split\nm1,safe,val\nm4,,\nm2,toxic,test\nm3,safe,train\n"
    for data in (load(ATOMS, BONDS), load(unlabelled, BONDS, graphs=table)):
        assert (data.task, data.ids, data.y.tolist()) == ("graph", ("m2", "m1", "m3", "m4"), [1, 0, 0, -1])
        assert (data.x[:, 0].tolist(), data.batch.tolist()) == ([1, 3, 2, 4, 5, 6], [0, 0, 1, 1, 2, 3])
        assert data.edge_index.tolist() == [[0, 1, 2, 3], [1, 0, 3, 2]]
        assert sorted(torch.cat([data.train, data.val, data.test]).tolist()) == [0, 1, 2]
    assert split(data) == [[2], [1], [0]]
    with pytest.raises(GmlaasError, match="column 'label': this looks like"):
        load(ATOMS, BONDS)


@pytest.mark.parametrize(
    ("nodes", "edges", "cause"),
    [
        (ATOMS.replace("m1,b,safe", "m1,b,toxic"), BONDS, "row 5, column 'label': this differs from row 3"),
        (
            ATOMS,
            "source,target\na,b\n",
            "row 3, column 'id': duplicate id 'a'.*give edges.csv a graph column",
        ),
        (
            "graph,id\n1,a\n2,b\n",
            "source,target\na,b\n",
            "row 2, column 'target': this edge joins two graphs",
        ),
        (NODES, EDGES, "has no column 'graph'"),
    ],
)
def test_faults_in_graphs(load, nodes, edges, cause):
    with pytest.raises(GmlaasError, match=cause):
        load(nodes, edges, "graph")


def test_a_graphs_value_may_be_repeated_on_its_nodes(load):
    nodes = ATOMS.replace("toxic", "-1.5").replace("safe", "0")
    data = load(nodes, BONDS, options='kind = "values"')
    assert data.y.nan_to_num(9).tolist() == [[-1.5], [0], [0], [9]]
    with pytest.raises(GmlaasError, match="row 5, column 'label': this differs from row 3"):
        load(nodes.replace("m1,b,0", "m1,b,2"), BONDS)
