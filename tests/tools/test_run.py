import json
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from npu_forward.tools import run
from tests.support import tiny
from tests.support.commands import run_tool
from tests.support.server import TIMEOUT

SAMPLED = ["--temperature", "1", "--seed", "1", "-n", "30", "--no-eos"]


@pytest.fixture
def npu_run(checkpoint, monkeypatch, capsys, load):
    """`npu_run(*arguments)` is (status, stdout, stderr) of the command, run in this process."""
    load()

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", None)
        monkeypatch.setattr("sys.argv", ["npu-run", "-m", str(checkpoint()), "--backend", "cpu", *map(str, arguments)])
        try:
            run.main()
        except SystemExit as ended:
            return ended.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return call


def test_the_answer_goes_to_stdout_and_timings_to_stderr(npu_run, load):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]
    expected = load().generate(messages, temperature=1, seed=1, max_tokens=30, ignore_eos=True)
    status, out, err = npu_run("Why?", "--system", "Be brief", *SAMPLED)
    assert (status, out) == (0, expected.text + "\n")
    assert "answer: 30 tokens" in err


def test_ids_in_and_out(npu_run, load):
    expected = load().generate([1, 2, 3], max_tokens=4, ignore_eos=True).ids
    assert npu_run("--ids", "1 2 3", "-n", 4, "--no-eos")[1] == "".join(f"{token}\n" for token in expected)


def test_per_row_and_logits_out(npu_run, load, tmp_path):
    expected = load().logits([5, 6, 7])
    for more in ([], ["--logits-out", tmp_path / "logits.npy"]):
        assert npu_run("--ids", "5 6 7", "--per-row", *more)[1].split() == [str(token) for token in expected.argmax(1)]
    saved = np.load(tmp_path / "logits.npy")
    assert (saved.shape, saved.tobytes()) == ((3, 259), expected.tobytes())


def test_json(npu_run, load):
    earlier = load().runner.lease.launcher.counts.total()  # of this process's other engines
    result = json.loads(npu_run("--raw", "Hi", "--json", "-n", 1)[1])
    assert result.keys() == {"text", "ids", "prompt_tokens", "finish_reason", "backend", "timings", "launches"}
    assert result["timings"].keys() == {"load_ms", "prompt_ms", "predicted_ms"}
    assert (result["prompt_tokens"], result["backend"], sum(result["launches"].values())) == (2, "cpu", earlier + 9)


@pytest.mark.parametrize("text", ["[1, 2]", '{"a": 1}', "None", "null", "-- x", "42"])
def test_arguments_that_look_like_data_stay_text(npu_run, text):
    result = json.loads(npu_run("--raw", "--json", "-n", 1, f"--stop={text}", "--", text)[1])
    assert result["prompt_tokens"] == len(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ids", "1 999"], "999 is out of range"),
        (["--ids", "-1"], "-1 is out of range"),
        (["--ids", "one"], "whole numbers"),
        (["--ids", ""], "empty"),
        ([""], "empty"),
        (["--ids", "1 2 3 4 5", "-c", 4], "5 tokens, but the context holds 4"),
        (["Hi", "-c", 99999], "model's context of 1024"),
        (["Hi", "--ids", "1"], "not both"),
        (["Hi", "--raw", "--system", "x"], "--system"),
        (["Hi", "--top-p", 7], "top_p"),
        (["Hi", "--threads", 0], "threads"),
        (["Hi", "--colour"], "--colour"),
        (["Hi", "--draft", "~no such user"], "~no such user"),
        (["Hi", "--logits-out", "/no/such/folder.npy"], "/no/such/folder.npy"),
    ],
)
def test_bad_input_gets_one_line(npu_run, arguments, message):
    status, out, err = npu_run(*arguments)
    assert status != 0
    assert out == ""
    [line] = err.splitlines()
    assert message in line


@pytest.mark.parametrize("variable", ["NPU_PREFILL_SPLIT", "NPU_BATCH_CHECK"])
def test_a_bad_variable_is_named(npu_run, monkeypatch, variable):
    monkeypatch.setenv(variable, "yes")
    status, _, err = npu_run("Hi")
    assert status == 1
    assert variable in err


def test_standard_input_as_windows_saves_it_and_json_logs(npu_run, checkpoint):
    stdin = "\ufeffWhy?\r\nTell me.\r\n".encode()
    done = run_tool("run", "-m", checkpoint(), *SAMPLED, "--log-format", "json", stdin=stdin)
    assert done.stdout == npu_run("Why?\nTell me.", *SAMPLED)[1]
    assert [json.loads(line) for line in done.stderr.splitlines()][-1]["event"].startswith("prompt: ")


def test_piped_text_goes_before_the_prompt(npu_run, checkpoint):
    done = run_tool("run", "-m", checkpoint(), "Summarise", *SAMPLED, stdin=b"Some notes.\n")
    assert done.stdout == npu_run("Some notes.\n\nSummarise", *SAMPLED)[1] != npu_run("Summarise", *SAMPLED)[1]


def test_an_idle_standard_input_does_not_hang_a_script(checkpoint):
    command = [sys.executable, "-m", "npu_forward.tools.run", "-m", checkpoint(), "-n", "1", "Hi"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.wait(TIMEOUT) == 0


def test_a_slow_command_in_a_pipeline_is_waited_for(checkpoint):
    writer = ["sh", "-c", "read line; printf abc"]
    command = [sys.executable, "-m", "npu_forward.tools.run", "-m", checkpoint(), "--raw", "--json", "-n", "1", "Hi"]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(writer, stdin=pipe, stdout=pipe) as slow,
        subprocess.Popen(command, stdin=slow.stdout, stdout=pipe, stderr=pipe) as process,
    ):
        first_line = process.stderr.readline()
        slow.stdin.close()
        assert b"waiting" in first_line
        assert json.loads(process.communicate()[0])["prompt_tokens"] == 5


def test_raw_text_keeps_its_line_ends(checkpoint):
    done = run_tool("run", "-m", checkpoint(), "--raw", "--json", "-n", 1, stdin=b"a\r\nb\r\n")
    assert json.loads(done.stdout)["prompt_tokens"] == 6


@pytest.mark.parametrize(("text", "encoding"), [("Why?", "utf-16-le"), ("Привет", "utf-16-le"), ("Café", "cp1252")])
def test_standard_input_that_is_not_utf_8_is_refused(checkpoint, text, encoding):
    done = run_tool("run", "-m", checkpoint(), stdin=text.encode(encoding))
    assert (done.returncode, done.stdout) == (1, "")
    assert "not UTF-8" in done.stderr


def test_a_huge_standard_input_is_refused_in_little_memory(checkpoint):
    def peak_megabytes(text):
        command = [sys.executable, "-m", "npu_forward.tools.run", "-m", checkpoint(), "-n", "1"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        with process.stdin:
            process.stdin.write(text)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        return process.returncode, usage.ru_maxrss >> 10

    (fits, usual), (refused, peak) = peak_megabytes(b"Hi"), peak_megabytes(b"<|im_end|>" * 1_000_000)
    assert (fits, refused) == (0, 1)
    assert peak < usual + 150


def test_a_schema_binds_the_answer(npu_run, tmp_path):
    (tmp_path / "schema.json").write_text('\ufeff{"enum": ["yes", "no"]}', encoding="utf-8")
    assert npu_run("Well?", "--schema", tmp_path / "schema.json")[1] in ('"yes"\n', '"no"\n')
    (tmp_path / "schema.json").write_text("{")
    assert "not valid JSON" in npu_run("Well?", "--schema", tmp_path / "schema.json")[2]


def test_an_imported_model_runs_from_a_read_only_home(checkpoint, tmp_path):
    arguments, home = ["run", "-m", checkpoint(), "Hi", *SAMPLED], {"NPU_FORWARD_HOME": str(tmp_path)}
    expected = run_tool(*arguments, **home).stdout
    for path in [tmp_path, *tmp_path.rglob("*")]:
        path.chmod(0o555)
    done = run_tool(*arguments, as_a_plain_user=True, **home)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr


@pytest.mark.parametrize("module", ["cyclopts", "pydantic", "numpy", "numba"])
def test_ctrl_c_during_any_import_ends_it_quietly(checkpoint, module):
    script = f"""
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(lambda event, of: event == "import" and of[0] == "{module}" and signal.raise_signal(2))
        from npu_forward.tools.entry import run
        run()
    """
    command = [sys.executable, "-c", textwrap.dedent(script), "-m", checkpoint(), "-n", "1", "Hi"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stderr.strip()) == (130, b"")


@pytest.mark.parametrize("interrupted", [True, False], ids=["Ctrl-C", "closed pipe"])
def test_an_interruption_ends_it_quietly(tmp_path, interrupted):
    model = tiny.write_checkpoint(tmp_path, max_position_embeddings=10**6)
    command = [sys.executable, "-m", "npu_forward.tools.run", "-m", model, "--ids", "1", "--no-eos"]
    restore_interrupts = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, preexec_fn=restore_interrupts) as process:
        process.stdout.readline()
        if interrupted:
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        errors = process.stderr.read().decode()
    assert process.returncode == (130 if interrupted else 141)
    assert "Traceback" not in errors
    assert "error" not in errors.lower()


@pytest.mark.parametrize("tool", ["run", "kit"])
def test_help_loads_no_heavy_library(tool):
    done = run_tool(tool, "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "Usage" in done.stdout
    assert "numba" not in done.stderr


def test_bench_reports_what_fits_the_context(checkpoint):
    report = json.loads(run_tool("kit", "bench", "-m", checkpoint(), "--json").stdout)
    cells = [(cell["name"], cell["prompt_tokens"], cell["streams"]) for cell in report["results"]]
    assert cells == [("prefill", 17, 1), ("prefill", 512, 1), ("decode", 17, 1), ("decode", 17, 8)]
    assert all(cell["tokens_per_second"] > 0 for cell in report["results"])


@pytest.mark.hub
def test_a_real_model_answers():
    done = run_tool("run", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-n", 80, "Why is the sky blue?")
    assert done.returncode == 0, done.stderr
    assert "scatter" in done.stdout
