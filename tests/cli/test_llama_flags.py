"""`qvl serve` on llama-server's command lines and environment."""

import pytest

from qvl.cli.llama_flags import SERVER_VARIABLES
from qvl.cli.model_flags import model_arguments
from qvl.cli.serve import _policy, build_parser, read_flags


def read(line):
    return read_flags(line.split())


def test_a_line_from_a_model_card(caplog):
    caplog.set_level("INFO", "qvl")
    flags = read("-m m.gguf -ngl 99 -cb --kv-unified --metrics -ctk q4_0 -ctv bf16 -np -1 --typical 1.0 --no-webui")
    options = model_arguments(flags)
    assert (options["cache_type_k"], options["cache_type_v"], options["parallel"]) == ("q8_0", "f16", None)
    assert "no effect here: -ngl -cb --kv-unified --metrics" in caplog.text
    assert not _policy(flags).serves_page


@pytest.mark.parametrize("flag", ["--mirostat 2", "--rope-scale 4", "--context-shift", "--pooling mean"])
def test_what_would_change_answers_is_refused_by_name(capsys, flag):
    with pytest.raises(SystemExit):
        read(f"-m m.gguf {flag}")
    assert f"{flag.split()[0]} of llama.cpp is not supported" in capsys.readouterr().err


def test_the_environment_stands_in_for_flags(monkeypatch, tmp_path):
    assert all(build_parser()._action_of(f) or build_parser()._action_of("--no" + f[1:]) for f in SERVER_VARIABLES)
    for name, value in {"MODEL": "e.gguf", "PORT": "1", "CTX_SIZE": "512", "WEBUI": "false"}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    monkeypatch.setenv("LLAMA_API_KEY", "one")
    (tmp_path / "keys").write_text("two\r\n\r\nthree\r\n", "utf-8-sig")
    flags = read(f"--port 2 --api-key-file {tmp_path / 'keys'}")
    assert (flags.model, flags.port, flags.ctx_size, flags.webui) == ("e.gguf", 2, 512, False)
    assert _policy(flags).api_keys == ["one", "two", "three"]
    assert read("-hf a/b").model is None


def test_a_value_that_is_replaced_gets_a_warning(caplog):
    assert read("-m a.gguf --model b.gguf").model == "b.gguf"
    assert "--model takes one value" in caplog.text


def test_negated_variables_a_projector_and_two_keys(monkeypatch):
    variables = {"LLAMA_ARG_NO_WEBUI": "1", "LLAMA_ARG_MMPROJ": "p.gguf", "LLAMA_API_KEY": "a", "QVL_API_KEY": "b"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    flags = read("-m m.gguf")
    assert (flags.webui, flags.mmproj, _policy(flags).api_keys) == (False, "p.gguf", ["b"])
