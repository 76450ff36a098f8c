"""The attacks, and their forms of copy, in a few words each."""

ATTACKS = {
    "boundary": "asks about noise on the copy's decision boundaries",
    "vote": "repeats each query and takes the commonest answer",
    "mimic": "forges inputs with the data's statistics",
    "early": "drops a key's answers once they change",
    "near-copies": "gives each key one forged input, and asks about slightly edited copies of it",
    "knockoff": "asks about another dataset",
    "active": "chooses the most telling real items",
    "real-data": "asks about all real items outside the test set",
    "forms-free": "searches for each feature's scale, and tries several forms of copy",
    "forms-statistics": "draws inputs at each feature's own scale, and tries several forms of copy",
    "forms-real": "asks about real items at random, and tries several forms of copy",
    "trident": "trains a generator of queries against the copy",
}
FORMS = {
    "node": "features alone, features smoothed over neighbours, a node and its neighbours weighed apart "
    "(with or without a hidden layer), and a GCN",
    "link": "features alone, GraphSAGE and a GCN, each with a dot product",
    "graph": "GraphSAGE and GIN",
}
