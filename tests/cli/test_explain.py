from xml.etree import ElementTree

import pytest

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


def test_a_mesh_too_large_to_list_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["explain", "--mesh", "99999x99999"])
    assert "at most 1048576 ranks" in capsys.readouterr().err


def test_the_program_can_be_dumped_after_every_pass(capsys, monkeypatch):
    monkeypatch.setenv("FUSER_DIST_DUMP", "nope")
    assert main(["explain", "--size", "tiny"]) == 1
    passes = capsys.readouterr().err.partition("'nope'; the passes are ")[2].strip().split(", ")
    monkeypatch.setenv("FUSER_DIST_DUMP", "all")
    assert main(["explain", "--size", "tiny", "--backend", "cpu"]) == 0
    dumped = [line[8:] for line in capsys.readouterr().err.splitlines() if line[:8] == "# after "]
    assert list(dict.fromkeys(dumped)) == passes
