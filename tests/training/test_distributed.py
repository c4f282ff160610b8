"""The data-parallel example gives the same result in one process and in two."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "data_parallel.py"


def run_concurrently(*argument_lists):
    commands = [
        [sys.executable, EXAMPLE_PATH, *map(str, arguments)] for arguments in argument_lists
    ]
    processes = [subprocess.Popen(c, stdout=subprocess.PIPE, text=True) for c in commands]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(processes)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.slow
def test_two_processes_match_one(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE_PATH.parents[1]))
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        address = f"127.0.0.1:{server_socket.getsockname()[1]}"
    common_arguments = "--coordinator", address, "--processes", 2, "--process-id"
    first_result, second_result = run_concurrently((*common_arguments, 0), (*common_arguments, 1))
    (single_process_result,) = run_concurrently(())
    assert first_result == second_result
    np.testing.assert_allclose(first_result["mean"], single_process_result["mean"], atol=1e-5)
    np.testing.assert_allclose(first_result["std"], single_process_result["std"], rtol=1e-4)
    np.testing.assert_allclose(first_result["std"], first_result["exact std"], rtol=0.1)
