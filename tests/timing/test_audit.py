import tomllib
from pathlib import Path

import pytest

import tiletwin as tw
from tiletwin._timing.gpu import measuring

from support import shared

# A kernel that takes 400 cycles to launch and 300 a wave of 96 values, where the shipped one takes about 460.
NEW_GELU = "kernel,revision,cols,cycles\n" + "".join(
    f"gelu,1001,{96 * waves},{400 + 300 * waves}\n" for waves in (1, 2, 3, 5, 8, 13)
)
CLEAN = "device,m,k,n,time_us\nh100,4096,4096,4096,1181.5\nh100,16,512,1024,4.125\n"


def audit(cli, text, *arguments):
    Path("t.csv").write_bytes(text.encode())
    return cli("audit", "t.csv", *arguments)


def test_old_parameters_are_stale_on_the_new_revisions_timings(cli):
    arguments = ("audit", shared("measurements/ipu21_kernels.csv"), "-d", "ipu21", "--cases", "latest=1", "--json")
    assert cli(*arguments, "--fail-if-stale").status == 0
    old = cli(*arguments, "--set", "revision=0909", "--fail-if-stale")
    assert old.status == 1
    stale = {name.split("/")[1] for name in old.json["stale"]}
    assert stale >= {"layernorm", "add_layernorm", "apply", "moments", "add", "bias_gelu", "gelu_to_fp8"}
    assert "reduce_add" not in stale  # it was not rewritten


def test_a_fit_mends_a_stale_family_and_never_overwrites(cli):
    before = audit(cli, NEW_GELU, "-d", "ipu21", "--fit", "v1.toml", "--json").json
    assert before["stale"] == ["ipu21/gelu/1001"]
    assert before["families"][0]["bias"] > 0.3
    assert before["families"][0]["worst"][0]["line"] == 7
    assert before["fit"][0]["error_before"] > 0.3 > 0.005 > before["fit"][0]["error_after"]
    assert tw.estimate("gelu", cols=960, device="ipu21", calibration="v1.toml").cycles == pytest.approx(3400, rel=0.002)

    saved = Path("v1.toml").read_text()
    again = cli("audit", "t.csv", "-d", "ipu21", "--fit", "v1.toml")
    assert (again.status, Path("v1.toml").read_text()) == (2, saved)
    second = audit(cli, CLEAN, "--calibration", "v1.toml", "--fit", "v2.toml")
    assert "Saved version 2" in second.out
    families = tomllib.loads(Path("v2.toml").read_text())["family"]
    assert set(families) == {"ipu21/gelu/1001", "h100/matmul_16bit/aiconfigurator"}


def test_the_error_after_a_fit_is_not_the_error_on_the_fitted_rows(cli):
    report = audit(cli, "kernel,cols,cycles\ngelu,960,9000\n", "-d", "ipu21", "--fit", "v1.toml", "--json").json
    assert report["fit"][0]["error_after"] == pytest.approx(report["fit"][0]["error_before"])


def test_rows_that_cannot_be_priced_are_listed(cli):
    text = NEW_GELU + "fft,,96,5\ngelu,,96,\ngelu,,x,9\ngelu,,96,-1\ngelu,0101,96,800\ngelu,,96,1,000\n"
    report = audit(cli, text, "-d", "ipu21", "--json").json
    assert [row["line"] for row in report["unpriced"]] == [8, 9, 10, 11, 12, 13]
    assert report["families"][0]["rows"] == 6
    assert "(line 9)" in cli("audit", "t.csv", "-d", "ipu21").out


def test_cases_select_by_name_and_by_cell(cli):
    text = NEW_GELU + "add,913,576,900\nadd,0909,576,1068\n"

    def counts(cases):
        families = audit(cli, text, "-d", "ipu21", "--cases", cases, "--json").json["families"]
        return {family["family"]: family["rows"] for family in families}

    assert counts("ADD,revision=0913") == {"ipu21/add/0913": 1}
    assert counts("gelu,cols=96,cols=192") == {"ipu21/gelu/1001": 2}
    assert "Did you mean gelu" in cli("audit", "t.csv", "--cases", "gleu").err


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "Timings, March; run 2\n\n" + CLEAN.replace("\n", ",,\n,,,,\n"),
        'Device, M, K, N, Time (µs)\nH100,"4,096","4,096",4096.0,"1,181.50"\nH100,16,512,"1,024",4.125\n',
        "device;m;k;n;time_us\nh100;4.096;4 096;4096;1.181,5\nh100;16;512;1.024;4,125\n",
        ",time_ms,n,k,m,card,note\n0,1.1815,4096,4096,4096,h100,a\n1,4.125E-03,1024,512,16,h100,\n",
    ],
)
def test_files_as_spreadsheets_save_them_read_the_same(cli, text):
    def read(text):
        report = audit(cli, text, "--json").json
        return [(row["case"], round(row["measured_cycles"], 3)) for row in report["families"][0]["worst"]]

    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No header"),
        ("m,k,n,time_us\n", "no rows"),
        ("m,k,n,M,time_us\n1,1,1,1,1\n", "column m twice"),
        ("m,k,n,time\n1,1,1,1\n", "No column holds the times"),
        ("m,k,n,time_us\n1,1,1,1\n", "--device"),
        ("device;m;k;n;time_us\nh100;8;8;8;4,125\n", "decimals or thousands"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(cli, text, message):
    outcome = audit(cli, text)
    assert outcome.status == 2
    assert message in outcome.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version = 2", "format_version = 3", "Upgrade"),
        ("\ncall = ", "\ncall = -", "must be from"),
        ("\ncall", "\ncal", "exactly these parameters"),
        ("ipu21/gelu/", "ipu21/gleu/", "Unknown family"),
        ("\nversion = 1", "", "'version' is missing"),
        ("[family", "family", "not a calibration"),
    ],
)
def test_a_damaged_calibration_is_refused(cli, old, new, message):
    audit(cli, NEW_GELU, "-d", "ipu21", "--fit", "v1.toml")
    Path("bad.toml").write_text(Path("v1.toml").read_text().replace(old, new))
    with pytest.raises(tw.InputError, match=message):
        tw.estimate("gelu", cols=96, device="ipu21", calibration="bad.toml")


OLD_CALIBRATION = """format_version = 1
version = 3
[family."ipu21/pack/0922"]
rows = 2
mean_error = 0.0
median_error = 0.0
parameters = {call = 280, single_panel_bundles = 24, panel_bundles = 82, load_bundles = 2, transpose_bundles = 8, \
tail_bundles = 16, zero_bundles = 6}
[family."ipu21/unpack/0922"]
parameters = {call = 300, guard_bundles = 13, step_bundles = 15}
"""


def test_a_calibration_of_version_1_keeps_its_prices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old.toml").write_text(OLD_CALIBRATION)
    narrow, wide = (
        tw.estimate("pack", rows=rows, cols=cols, dtype="f8", device="ipu21", calibration="old.toml")
        for rows, cols in ((73, 32), (53, 192))
    )
    assert narrow.cycles == pytest.approx(280 + 13 * 6 * (24 + 4 * 2))
    assert wide.cycles == pytest.approx(280 + 9 * 6 * 6 * (82 + 4 * 2))
    assert wide.error is None
    shape = {"matrices": 2, "rows": 31, "cols": 65, "padded_rows": 32, "padded_cols": 66}
    unpacked = tw.estimate("unpack", **shape, device="ipu21", calibration="old.toml")
    assert unpacked.cycles == pytest.approx(300 + 6 * 33 * 6 * (15 + 13))


def test_the_function_returns_what_the_command_prints(cli):
    printed = audit(cli, NEW_GELU, "-d", "ipu21", "--cases", "gelu", "--set", "revision=0913")
    found = tw.audit("t.csv", device="ipu21", cases="gelu", overrides={"revision": 913})
    assert printed.out == f"{found!r}\n"
    assert found.stale == ("ipu21/gelu/0913",)


def test_a_card_with_only_a_data_sheet_gets_a_family_of_its_own(cli):
    rows = [f"rtx4090,{batch},32,128,1,4096,{30 + 140 * batch}\n" for batch in (1, 2, 4, 8, 16)]
    audit(cli, "device,batch,heads,head_dim,queries,keys,time_us\n" + "".join(rows), "--fit", "mine.toml")
    shape = {"batch": 12, "heads": 32, "head_dim": 128, "queries": 1, "keys": 4096}
    found = tw.estimate("attention", **shape, device="rtx4090", calibration="mine.toml")
    assert found.seconds == pytest.approx(1710e-6, rel=0.03)
    assert (found.measured_rows, found.transfer_error, found.outside) == (5, None, ())


def test_a_batch_column_counts_only_for_a_batched_matmul(cli):
    def predicted(kernel):
        found = audit(cli, f"kernel,batch,m,k,n,time_us\n{kernel},64,1,1024,1024,50\n", "-d", "h100", "--json").json
        return found["families"][0]["worst"][0]["predicted_cycles"], found["ignored_columns"]

    for kernel, batch, ignored in (("matmul", 1, ["batch"]), ("bmm", 64, [])):
        cycles = tw.estimate("matmul", batch=batch, m=1, k=1024, n=1024, device="h100").cycles
        assert predicted(kernel) == (pytest.approx(cycles), ignored)


def test_whole_plans_are_audited_and_refitted(cli):
    small = {"m": 60, "k": 256, "n": 512, "tiles": 48}
    plans = tw.plan("mlp", **small, device="ipu21", trace="2x4x6+2x2x12,batch=3")
    header = "workload,m,k,n,tiles,plan,cycles\n"
    rows = [
        (f'"{plans.trace.priced.plan}"', plans.trace.priced.cycles),
        ("", plans.plans[0].cycles),
        ("9x9x9+1x1x1", 9),
    ]
    text = header + "".join(f"mlp,60,256,512,48,{plan},{1.25 * cycles}\n" for plan, cycles in rows)
    found = audit(cli, text, "-d", "ipu21", "--fit", "slow.toml", "--json").json
    assert (found["stale"], found["families"][0]["bias"]) == (["ipu21/exchange/0906"], pytest.approx(-0.2))
    assert "needs 729 tiles" in found["unpriced"][0]["reason"]
    assert tw.plan("mlp", **small, device="ipu21", calibration="slow.toml").plans[0].cycles > 1.1 * rows[1][1]


def test_the_plot_names_the_stale_family(cli):
    pytest.importorskip("matplotlib")
    assert audit(cli, NEW_GELU, "-d", "ipu21", "--plot", "audit.svg").status == 0
    assert "%, stale" in Path("audit.svg").read_text()


@pytest.fixture
def stand_in(monkeypatch):
    """The CPU in a GPU's place. It reports 20 microseconds, and spoils the result when n is 48."""
    torch = pytest.importorskip("torch")

    class Cpu:
        place, name = "cpu", "NVIDIA H100 80GB HBM3"

        def time(self, call):
            result = call()
            return 20e-6, result.roll(1, 1) if result.shape[1] == 48 else result

    Cpu.torch = torch
    monkeypatch.setattr(measuring, "Gpu", Cpu)


@pytest.mark.usefixtures("stand_in")
def test_measuring_checks_each_result_and_saves_the_times(cli):
    rows = [f"{dtype},40,256,32,\n" for dtype in ("bf16", "fp16", "tf32", "fp32", "fp64", "fp8")]
    text = "dtype,m,k,n,out_dtype\n" + "".join(rows) + "bf16,40,256,48,\ntf32x3,8,8,8,\nbf16,8,8,8,fp32\n"
    outcome = audit(cli, text, "--measure", "times.csv", "--json")
    assert outcome.status == 1
    assert [row["line"] for row in outcome.json["wrong_results"]] == [8]
    assert [row["line"] for row in outcome.json["unpriced"]] == [9, 10]
    assert Path("times.csv").read_text().splitlines()[1] == "h100,bf16,40,256,32,20.0000"
    assert sum(family["rows"] for family in cli("audit", "times.csv", "--json").json["families"]) == 6


def test_measuring_without_a_gpu_says_so(cli, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch").cuda, "is_available", lambda: False)
    outcome = audit(cli, CLEAN, "--measure", "times.csv")
    assert (outcome.status, "sees no GPU" in outcome.err, Path("times.csv").exists()) == (2, True, False)
