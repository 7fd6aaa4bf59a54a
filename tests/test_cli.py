"""`hodsl explain`."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hodsl.cli import main

NGNN = "H[i,j] = sum_k mlp(X[i,k]) * A[k,j] on X[i,j]"
SMALL = ["--backend=scatter", "--graphs=2", "--nodes=6"]


@pytest.fixture
def explain(capsys):
    def run(*arguments):
        status = main(["explain", *SMALL, *map(str, arguments)])
        out, err = capsys.readouterr()
        assert (bool(out), bool(err)) == (status == 0, status != 0)
        return out or err

    return run


def test_it_prints_the_plan_what_it_made_up_and_the_code(explain):
    printed = explain(NGNN, "--strategy=sparse")
    assert printed.startswith(NGNN)
    assert all(part in printed for part in ("messages from T0", "mlp = Linear(32, 32)", "def forward", "index_select"))
    assert explain(NGNN, "--strategy=sparse").replace("cached", "just built") == printed


@pytest.mark.parametrize(
    "rule",
    [
        "h[i] = mlp((1 + eps) * x[i] + sum_j A[j,i] * x[j])",
        "h[i] = sum_j f(x[i], x[j], E[j,i]) + g[]",
        "h[i] = f(x[i]) + f(cat(x[i], x[i]))",
        "h[i] = x[i] + cat(a[i], b[i])",
        "h[i] = flatten(sum_j softmax_j(leaky_relu(dot(heads(q(x[i]), H), heads(x[j], H)), slope)) * A[j,i])",
        "h[i] = reduce_j(aggregate, x[j] if A[j,i])",
        "H[i,j] = embed(D[i,j]) if D[i,j] <= hops and not root[i] else X[i,j]",
        "s[i] = score(x[i]); h[i] = x[i] if s[i] > 0",
        "h[v] = sum_{u,r}(W[r] * x[u] if kind[u,v] == r)",
        "z[e] = mean_v H[v,e] * x[v]; y[] = head(max_e z[e]); return z, y",
        "T[i,j,k,l] = f(Q[i,j,k,l], P[i,j,k])",
        "T[a,b,c,d,e,f] = x[a] * x[b] * x[c] * x[d] * x[e] * x[f] on U[a,b,c,d,e,f]",
        "α[i] = φ(x[i]) * λ",
        "y[] = 2",
    ],
)
def test_any_rule_gets_stand_ins(explain, rule):
    plan = json.loads(explain(rule, "--format=json"))
    assert plan["steps"] and all(step["rows"] is not None for step in plan["steps"])


def test_options_shape_the_sample(explain):
    rule = "h[i] = sum_j softmax_j(score(x[j])) * heads(x[j], 3) * A[j,i]"
    options = ["--width=12", "--features=score=3,1", "--graphs=3", "--nodes=5", "--strategy=masked", "--profile"]
    last = json.loads(explain(rule, *options, "--format=json"))["steps"][-1]
    assert (last["rows"], last["features"], last["strategy"]) == (15, [3, 4], "masked")
    assert last["forward_seconds"] > 0 and last["backward_seconds"] > 0


def test_graphs_of_one_node(explain):
    assert json.loads(explain(NGNN, "--nodes=1", "--format=json"))["steps"][-1]["rows"] == 2


def test_the_page(explain):
    page = explain(NGNN, "--format=html")
    assert page.startswith("<!doctype html>") and "<svg" in page and page.isascii()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_or_standard_input(explain, tmp_path, monkeypatch, encoding, line_end):
    data = f"# Größe{line_end}\tα[i] = x[i];{line_end}{line_end}h[i] = α[i] * 2{line_end}".encode(encoding)
    (file := tmp_path / "width=2.txt").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert explain(file) == explain("-") == explain("# size\nα[i] = x[i]\n\nh[i] = α[i] * 2")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["h[i,j] = B[i,k] * C[k,j]"], "sum_k B[i,k]"),
        (["h[i] = sum(x[i])"], "sum_k(...)"),
        (["h[i] = x[i] + x(y[i])"], "square brackets"),
        (["h[i] = x[i] * i"], "used as a value"),
        (["h[i] = train(x[i])"], "another name"),
        (["h[i] = (x[i]"], "never closed"),
        (["h[i] = " + "(" * 5000 + "x[i]" + ")" * 5000], "several statements"),
        (["h[i] = heads(x[i], 5)"], "--features"),
        ([NGNN, "--features=Z=2"], "Z: the rules have no such"),
        ([NGNN, "--graphs=2000000000"], "at most"),
        (["missing.txt"], "cannot read 'missing.txt'"),
        (["h[i]"], "a rule in quotes"),
        (["."], "cannot read"),
    ],
)
def test_a_mistake_gets_a_message(explain, arguments, words):
    assert words in explain(*arguments)


@pytest.mark.parametrize(("data", "words"), [(b"", "no rule"), (NGNN.encode("utf-16"), "save it as UTF-8")])
def test_a_file_that_has_no_rules(explain, tmp_path, data, words):
    (file := tmp_path / "rules").write_bytes(data)
    assert words in explain(file)


@pytest.mark.parametrize("option", ["--nodes=0", "--width=x", "--features=X", "--features=X=2,", "--backend=gpu"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", NGNN, option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def test_from_a_shell_that_knows_only_ascii():
    command, environment = [sys.executable, "-m", "hodsl", "explain", NGNN], os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert "@kernel" in done.stdout.decode() and "·" in done.stdout.decode()
