from xml.etree import ElementTree

from fuser_dist.cli import main


def test_a_thousand_ranks_are_explained_without_them(tmp_path, capsys):
    page, picture = tmp_path / "plan.html", tmp_path / "plan.svg"
    options = ["--parallel", "sp", "--mesh", "128x8", "--rank", "1023", "--backend", "cpu"]
    assert main(["explain", *options, "--html", str(page), "--svg", str(picture)]) == 0
    text = capsys.readouterr().out
    assert "forward plan of rank 1023" in text and "backward plan of rank 1023" in text
    assert "chunks over x: ranks 1016, 1017, ..., 1023" in text
    assert "allreduce of 151 MB over y: ranks 7, 15, ..., 1023" in text
    assert "mesh 128x8 (a corner)" in page.read_text() and page.stat().st_size < 3e6
    words = " ".join(ElementTree.parse(picture).getroot().itertext())
    assert "forward, serial" in words and "backward, overlapped" in words


def test_a_rank_outside_the_mesh_is_refused(capsys):
    assert main(["explain", "--mesh", "4", "--rank", "4"]) == 1
    assert "--rank 4 is not one of the mesh's 4 ranks" in capsys.readouterr().err
