import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fastgat
from fastgat.cli import main
from fastgat.cli.output import print_json, print_table


def hear_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(*argv, **env):
    return subprocess.Popen(
        [sys.executable, "-m", "fastgat", *argv],
        cwd=Path(fastgat.__file__).parents[1],
        env=os.environ | env,
        preexec_fn=hear_ctrl_c,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_no_command_lists_the_commands(capsys):
    assert main([]) == 0
    assert {"info", "check", "train", "bench"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", ["info", "check", "train", "predict", "bench"])
def test_each_commands_help_has_examples(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    options, _, examples = capsys.readouterr().out.partition("examples:")
    assert "--json" in options
    assert f"fastgat {command}" in examples


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["tarin"], "tarin"),
        (["train", "--runs", "0"], "--runs: expected a whole number"),
        (["train", "--runs", "many"], "got 'many'"),
        (["train", "--dropout", "1.5"], "--dropout: expected a rate"),
        (["train", "--lr", "nan"], "--lr: expected a number above 0"),
        (["train", "--device", "cuda:99"], "no device 'cuda:99'"),
    ],
)
def test_a_bad_argument_gets_one_line(capsys, argv, cause):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


@pytest.mark.parametrize(
    "env", [{"FASTGAT_BACKEND": "quantum"}, {"FASTGAT_BACKEND": "cuda"}, {"FASTGAT_ISA": "quantum"}], ids=str
)
def test_a_bad_setting_in_the_environment_gets_one_line(env):
    process = start("train", "--epochs", "1", "--json", **env)
    out, err = process.communicate()
    assert (process.returncode, out, err.count("\n")) == (2, "", 1), err
    assert all(value in err for value in env.values())


def test_ctrl_c_stops_without_a_traceback():
    with start("train", "--runs", "1000") as process:
        try:
            assert process.stdout.readline().startswith("Data:")
            process.send_signal(signal.SIGINT)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, err) == (130, "fastgat train: interrupted\n")


@pytest.mark.parametrize("how", ["module", "script"])
def test_ctrl_c_while_torch_is_imported_stops_without_a_traceback(tmp_path, how):
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    (tmp_path / "fastgat").write_text("from fastgat.cli import main\nmain()\n")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(fastgat.__file__).parents[1]}"}

    def run(*argv):
        command = [sys.executable, *argv]
        return subprocess.run(command, env=env, capture_output=True, text=True, preexec_fn=hear_ctrl_c)

    command = run("-u", "-m", "fastgat", "info") if how == "module" else run(tmp_path / "fastgat", "info")
    assert (command.returncode, command.stderr) == (130, "fastgat: interrupted\n")
    assert "KeyboardInterrupt" in run("-c", "import fastgat", "fastgat").stderr


def test_a_reader_that_stops_early_causes_no_noise():
    with start("info") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_json_is_strict(capsys):
    print_json({"errors": (1.5, math.nan, math.inf)})
    assert json.loads(capsys.readouterr().out) == {"errors": [1.5, None, None]}


def test_tables_align_numbers_right_and_text_left(capsys):
    print_table(["name", "ms"], [("a", 1.5), ("longer", 100.25)])
    assert capsys.readouterr().out == "name        ms\n------  ------\na          1.5\nlonger  100.25\n"
