"""A tiny graph as users' files, for the tests of data/own/."""

import numpy as np
import pytest
import scipy.sparse as sp

import data
from common.errors import UserError

BUGS = ZeroDivisionError | NameError | AttributeError | AssertionError  # no fault of a file raises these
NODES = """\
id,label,split,income,score,city,joined,member
007,cat,train,1200,1.5,Zürich,2024-01-02,true
NA,dog,train,800,-0.25,Paris,2024-01-12,false
7,cat,val,25000,1234.5,New York,2023-12-31,true
Zoë,dog,val,,0.125,Paris,2024-03-01,false
e,cat,test,3100,2,,2024-02-29,true
f,dog,test,40,-7.75,Zürich,2024-01-02,true
g,,,950,3.5,Paris,2024-01-05,false
"""
EDGES = """\
source,target
007,NA
NA,007
7,Zoë
7,Zoë
e,e
e,007
g,7
"""


def write(folder, nodes=NODES, edges=EDGES):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (("nodes.csv", nodes), ("edges.csv", edges)):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def table(**columns):
    """A node table with the ids of EDGES, and these columns."""
    columns = {"id": ["007", "NA", "7", "Zoë", "e", "f", "g"], "label": [*"ababab", ""], **columns}
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def dense(x):
    return x.toarray() if sp.issparse(x) else x


def assert_same(one, other):
    np.testing.assert_array_equal(dense(one.x), dense(other.x))
    assert one.task_hash == other.task_hash
    assert one.node_ids.tolist() == other.node_ids.tolist() and one.label_names == other.label_names


def refusal(path, **options):
    with pytest.raises(UserError) as caught:
        data.load(path, **options)
    assert "\n" not in str(caught.value) and not isinstance(caught.value.__context__, BUGS)
    return str(caught.value)
