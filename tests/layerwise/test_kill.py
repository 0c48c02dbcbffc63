"""A process that is killed outright resumes to the same bytes. tests/runs/test_resume.py tries many more points."""

import multiprocessing
import os
import signal

import pytest
import torch

import quantize
from quantize.engine.store import journal
from tests.conftest import NO_STATE


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_run_that_is_killed_before_it_commits_a_layer_resumes_to_the_same_bytes(model, tmp_path):
    source = model("granitemoe")
    overrides = ["calib.samples=8", "calib.seq_len=64", "eval=none", "recipe.serve=[]", *NO_STATE]

    def run(name):
        return quantize.run("nvfp4_gptq", source, out=tmp_path / name, overrides=overrides).manifest

    def run_until_killed(commit=journal._commit):
        def commit_or_die(folder, name, rank, entry, *rest):
            if entry["layers"] == [1]:  # its tensors are on the disk, and its entry is not
                os.kill(os.getpid(), signal.SIGKILL)
            commit(folder, name, rank, entry, *rest)

        journal._commit = commit_or_die
        run("killed")

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the threads of OpenMP do not survive a fork
    try:
        whole = run("whole")
        child = multiprocessing.get_context("fork").Process(target=run_until_killed, daemon=True)  # it imports nothing
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL and not (tmp_path / "killed/checkpoint").exists()
        resumed = run("killed")
    finally:
        torch.set_num_threads(threads)
    assert (whole["resumed_layers"], resumed["resumed_layers"]) == (0, 1)
    assert all(resumed[key] == whole[key] for key in ("files", "modules"))
