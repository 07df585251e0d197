import pytest

from benchmarks import gpu


def table(capsys):
    lines = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[4:]]
    return [[cell.strip() for cell in cells] for cells in lines]


@pytest.mark.slow
def test_the_gpu_benchmark_measures_every_part_of_a_tiny_model(capsys):
    assert gpu.main(["--tiny"]) == 0
    rows = table(capsys)
    assert all(float(milliseconds) > 0 for _, milliseconds, _ in rows)
    text = str(rows)
    for phrase in (
        "of the read",
        "of a plain step",
        "of XLA's",
        "of a softmax",
        "Ngram and Recycle",
    ):
        assert phrase in text


def test_the_gpu_benchmark_starts_nothing_once_its_time_is_up(capsys):
    assert gpu.main(["--tiny", "--minutes", "0"]) == 0
    assert {milliseconds for _, milliseconds, _ in table(capsys)} == {"skipped"}
