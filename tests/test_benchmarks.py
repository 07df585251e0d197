import jax
import pytest

import jspec
from benchmarks import common, counted_job, gpu, gpu_checks, gpu_jobs
from jspec.models.attention import packed_attention


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        status = gpu.main(["--tiny", "--output", str(tmp_path / "gpu.jsonl"), *arguments])
        return status, common.load_records(tmp_path / "gpu.jsonl")

    return run


@pytest.mark.compile  # for the newest JAX, which has every kernel
def test_the_gpu_command_runs_from_end_to_end_in_the_interpreter(run, monkeypatch, rows_alike):
    few = list(gpu_checks.cases(*gpu.TINY.kernel_size))[-2:]  # the kernels' own tests run the rest
    monkeypatch.setattr(gpu_checks, "cases", lambda *size: few)
    with jax.numpy_rank_promotion("allow"):
        status, records = run("--backend", "interpret-mosaic", "--minutes", "999")
    assert not [one for one in records if isinstance(one["ms"], str)] and status == 0
    assert {one["part"] for one in records} == set(gpu.PARTS) - {"sizes"}
    for phrase in (
        "agrees with jnp",
        "the same",
        "of the read",
        "XLA's step",
        "of bfloat16's",
        "bits",
    ):
        assert phrase in str(records)


def test_it_starts_nothing_once_its_time_is_up(run):
    status, records = run("--backend", "jnp", "--minutes", "0")
    assert status == 0 and {one["ms"] for one in records} == {"skipped"}


@pytest.mark.usefixtures("retraced")
def test_attention_whose_bits_depend_on_a_tokens_place_fails_it(run, monkeypatch):
    attend = packed_attention.attend

    def uneven(*arguments, **settings):
        return attend(*arguments, **settings).at[0].multiply(1.01)

    assert run("--backend", "jnp", "bits")[0] == 0
    monkeypatch.setattr(packed_attention, "attend", uneven)
    status, records = run("--backend", "jnp", "bits")
    assert status == 1 and "differ from the prefill" in records[-1]["remark"]


@pytest.mark.slow
def test_wrong_tokens_fail_it_and_the_other_parts_still_run(run, monkeypatch):
    generate = jspec.LLM.generate

    def sampling_if_it_drafts(llm, *arguments, **settings):
        wrong = {"temperature": 9.0} if llm.speculative_sampling else {}
        return generate(llm, *arguments, **settings | wrong)

    monkeypatch.setattr(jspec.LLM, "generate", sampling_if_it_drafts)
    status, records = run("--backend", "jnp", "tokens", "drafting")
    assert status == 1 and "below plain decoding's" in records[0]["remark"]
    assert records[-1]["part"] == "drafting" and records[-1]["ms"] > 0


@pytest.mark.slow
def test_the_gpu_jobs_pass_only_while_drafts_change_no_bit(tmp_path, monkeypatch):
    def differing(name):
        status = gpu_jobs.main(["tiny", "--output", str(tmp_path / name)])
        return status, [one["answers that differ"] for one in common.load_records(tmp_path / name)]

    def hotter_if_it_drafts(llm, *arguments, **settings):
        wrong = {"temperature": 9.0} if llm.speculative_sampling else {}
        return generate(llm, *arguments, **settings | wrong)

    generate = jspec.LLM.generate
    monkeypatch.setattr(gpu_jobs, "KV_CACHE_BYTES", 2**22)
    assert differing("sound") == (0, [0] * 9)
    monkeypatch.setattr(jspec.LLM, "generate", hotter_if_it_drafts)
    assert differing("hotter") == (1, [0, 0, 0, 1, 2, 16, 1, 2, 16])


@pytest.mark.slow
def test_the_counted_job_fills_most_of_each_chips_free_memory_with_pages():
    counts = counted_job.count_on_chips(4, 16, 4, shortest=2, longest=4)
    assert 0.79 <= counts["the pages' share of the free memory"] <= 0.85


def test_the_counted_job_prefills_little_again_and_needs_one_forward_program():
    counts = counted_job.count(4, 4, kv_cache_bytes=15 * 10**8, shortest=100, longest=1600)
    assert counts["tokens written"] > 16 * 100 and counts["the most rows in a step"] > 4
    assert counts["tokens prefilled again, for each one written"] < 0.1
    assert counts["programs that hold the layers"] == 1
