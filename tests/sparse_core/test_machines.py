import pytest

import tiletwin as tw
from tiletwin.sparse_core import Config, read_gpgpusim

TEXT = """# A made-up chip, with each kind of line that GPGPU-Sim's files have
-gpgpu_n_clusters 10
-gpgpu_n_cores_per_cluster 2
-gpgpu_clock_domains 1000.0:1000.0:500.0:2000.0
# -gpgpu_clock_domains 1.0:1.0:1.0:1.0
-gpgpu_dram_timing_opt "nbk=8:CCD=2:
                        CL=9"
-gpgpu_n_mem 4
-gpgpu_dram_buswidth 8
-dram_data_command_freq_ratio 4  # quad rate
-gpgpu_cache:dl1  S:1:128:8,L:L:s:N:L,A:256:8
-gpgpu_cache:dl2 S:16:64:2,L:B:m:L:P,A:192:4
-gpgpu_num_sched_per_core 2
-gpgpu_pipeline_widths 2,0,2,2,2,2,0,2,2,2,5,2,2
-gpgpu_scheduler lrr
-gpgpu_sub_core_model 0
-gpgpu_operand_collector_num_units_gen 5
-gpgpu_num_reg_banks 2
-gpgpu_num_reg_banks 7
-ptx_opcode_latency_fp 4,13,4,9,39
-ptx_opcode_latency_tesnor 96
-some_offset -1
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "gpgpusim.config").write_bytes(text.encode())
        return read_gpgpusim(tmp_path / "gpgpusim.config")

    return read


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", " \r\n\r\n"), TEXT.upper().replace(",", ", ")])
def test_gpgpusim_options(read, text):
    assert read(text) == Config(
        sms=20,
        schedulers=2,
        policy="lrr",
        sub_core=False,
        collector_units=5,
        register_banks=7,
        writeback_width=5,
        fp32_latency=9,
        wmma_latency=96,
        l2_bytes=8 * 16 * 64 * 2,
        l2_bandwidth=8 * 32 // 2,
        dram_bandwidth=4 * 8 * 4 * 2,
    )


def test_tensor_units_are_shared_out_among_the_schedulers(read):
    assert read(TEXT + "-gpgpu_num_tensor_core_units 6").tensor_units == 3


def test_absent_options_keep_their_defaults(read):
    assert read("-gpgpu_scheduler gto") == Config()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-gpgpu_num_reg_banks many", "Line 23, -gpgpu_num_reg_banks: Expected a whole number"),
        ("-gpgpu_scheduler two_level_active:6:0:1", "Line 23, .*gto, lrr"),
        ("-ptx_opcode_latency_fp 4,13", "at least 4 values"),
        ("-gpgpu_n_mem\n-gpgpu_n_clusters 2", "Line 23: expected an option and its value"),
        ("-gpgpu_clock_domains 0:0:0:0", "Line 23"),
        ("-gpgpu_tensor_core_avail 0", "not modelled"),
        ("-gpgpu_num_int_units 4", "one for each scheduler"),
        ("-gpgpu_num_tensor_core_units 3", "Each of 2 schedulers"),
        ("-gpgpu_pipeline_widths 2,0,2,2,2,2,0,2,2,2,5,2,1", "Value 13"),
        ("-gpgpu_operand_collector_num_units_sp 6", "Specialised"),
        ("-gpgpu_sub_core_model 1", "multiple of schedulers"),
    ],
)
def test_bad_files(read, line, message):
    with pytest.raises(tw.DeviceError, match=f"gpgpusim.config: .*{message}"):
        read(TEXT + line)


@pytest.mark.parametrize(("text", "message"), [("", "none of"), ("#" * 2**21, "limit")], ids=["empty", "huge"])
def test_files_of_another_kind(read, text, message):
    with pytest.raises(tw.TiletwinError, match=message):
        read(text)


def test_settings_as_text():
    assert Config().changed("Buffer-Banks = 8, policy=LRR") == Config(buffer_banks=8, policy="lrr")
    with pytest.raises(tw.DeviceError, match="Did you mean buffer_banks"):
        Config().changed("buffer_bank=8")
    with pytest.raises(tw.DeviceError, match="buffer_queue: Expected a number from 1 to 64"):
        Config(buffer_queue=65)
    with pytest.raises(tw.DeviceError, match="omma_rows: Expected one of 4, 8, 16, 32, not 12"):
        Config(omma_rows=12)
