"""Claude Code and Codex, set up as the manual says, against a server whose model reads its tool calls from a script."""

import json
import os
import re
import shutil
import subprocess

import pytest

import qvl
from tests.support.scans import script_pages
from tests.support.serving import recipe, server_in_thread

NOTES = "".join(f"Line {number}.\n" for number in range(1, 31))


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def agent(qwen2, tmp_path, monkeypatch):
    """Its `run` has the model give these answers in turn, and returns the agent's output and the model's prompts."""
    model = qvl.load(qwen2.model, ctx_size=200_000)
    (tmp_path / "notes.txt").write_text(NOTES)
    (home := tmp_path / "home").mkdir()

    def run(command, answers, **variables):
        assert shutil.which(command[0]), f"{command[0]} is not on PATH: see docs/testing.md"
        requests = script_pages(monkeypatch, lambda _: answers.pop(0) if answers[1:] else answers[0])
        environment = {"PATH": os.environ["PATH"], "HOME": str(home), **variables}
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout, [model.detokenize(each.prompt.token_keys) for each in requests]

    with server_in_thread(model) as server:
        server.run, server.home = run, home
        yield server


def test_claude_code(agent, tmp_path):
    variables = dict(re.findall(r"(\w+)=(\S+)", recipe("Claude Code", "sh", agent)))
    answers = [
        call("Read", limit=2, offset=20, file_path=str(tmp_path / "notes.txt")),  # the reverse of its schema's order
        call("Write", content=NOTES.upper(), file_path=str(tmp_path / "loud.txt")),
        "It is done.",
    ]
    command = ["claude", "-p", "Shout the notes.", "--permission-mode", "acceptEdits", "--tools", "Read,Write"]
    said, prompts = agent.run(command, answers, **variables)
    assert said.strip() == "It is done." and (tmp_path / "loud.txt").read_text() == NOTES.upper()
    assert re.findall(r"Line (\d+)", prompts[1]) == ["20", "21"]


def test_codex(agent, tmp_path):
    (agent.home / ".codex").mkdir()
    (agent.home / ".codex/config.toml").write_text(recipe("Codex", "toml", agent))
    answers = [call("exec_command", workdir=str(tmp_path), cmd="tail -n 1 notes.txt"), "It is done."]
    said, prompts = agent.run(["codex", "exec", "--skip-git-repo-check", "Read the last note."], answers)
    assert said.strip() == "It is done." and "Line 30." in prompts[-1]
