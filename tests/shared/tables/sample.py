"""Small tables, and the dataset that they hold."""

import torch

NODES = """\
id,label,split,age,score
007,cat,train,1,0.5
7,dog,train,2,-1.25
NA,cat,val,3,0
b,dog,test,4,0.001
c,,,5,2
"""
EDGES = "source,target\n007,7\n7,NA\nNA,b\n"
X = torch.tensor([[1, 0.5], [2, -1.25], [3, 0], [4, 0.001], [5, 2]])
EDGE_INDEX = [[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]]


def assert_clean(data):
    assert data.x.equal(X) and data.edge_index.tolist() == EDGE_INDEX
    assert (data.ids, data.class_names) == (("007", "7", "NA", "b", "c"), ("cat", "dog"))
    assert (data.classes, data.y.tolist()) == (2, [0, 1, 0, 1, -1])
    assert split(data) == [[0, 1], [2], [3]]


def split(data):
    return [rows.tolist() for rows in (data.train, data.val, data.test)]


RING = "source,target,split\n" + "".join(
    f"{node},{(node + 1) % 12},{({0: 'test', 1: 'val'}).get(node, '')}\n" for node in range(12)
)
BARE = "id\n" + "".join(f"{node}\n" for node in range(12))
