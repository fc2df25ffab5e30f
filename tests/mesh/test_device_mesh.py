import pytest

import fuser_dist as fuser
from fuser_dist import DeviceMesh
from fuser_dist.testing import run_ranks

MESH = DeviceMesh([[4, 0, 2], [5, 3, 1]], names=("dp", "tp"))


def test_the_last_dimension_is_x():
    assert (MESH.shape, MESH.size, MESH.extent("x"), MESH.extent("dp")) == ((2, 3), 6, 3, 2)
    places = run_ranks(6, lambda: (MESH.index("dp"), MESH.index("x")))
    assert places == [(0, 1), (1, 2), (0, 2), (1, 1), (0, 0), (1, 0)]


def test_groups_are_in_mesh_order():
    assert MESH.group(3, ["x"]) == (5, 3, 1)
    assert MESH.group(3, ["y"]) == (0, 3)
    assert MESH.group(3, ["x", "y"]) == (4, 5, 0, 3, 2, 1)


def test_meshes_are_equal_by_their_ranks():
    assert MESH == DeviceMesh(MESH.ranks) and hash(MESH) == hash(DeviceMesh(MESH.ranks))
    assert DeviceMesh([0, 1]) not in (DeviceMesh([1, 0]), DeviceMesh([[0, 1]]))


@pytest.mark.parametrize(
    ("ranks", "names", "message"),
    [
        ([0, 1, 1], None, "rank 1 repeats"),
        ([[0, 1], [2]], None, "rectangular"),
        ([[[[0]]]], None, "1 to 3 dimensions, got 4"),
        (4, None, "1 to 3 dimensions, got 0"),
        ([], None, "one or more integers"),
        ([0.5], None, "integers"),
        ([-1], None, "between 0 and"),
        ([0, 1], ("dp", "tp"), "2 entries, but the mesh has 1"),
        ([[0, 1]], ("a", "a"), "distinct"),
        ([[0, 1]], ("x", "y"), "another axis"),
    ],
)
def test_bad_meshes(ranks, names, message):
    with pytest.raises(fuser.FuserError, match=message):
        DeviceMesh(ranks, names)
