"""Planning for half-size tables."""

import pytest
import torch

from lightning_shard import ShardingPlan, TableOptions
from lightning_shard.plan.planner import DoesNotFitError, make_plan
from lightning_shard.plan.specs import Cluster, TableSpec, UpdateSpec
from lightning_shard.plan.table_list import parse_options, read_tables

ADAGRAD, ROW_WISE = (
    UpdateSpec(rule="adagrad", state_per_element=1),
    UpdateSpec(rule="row_wise_adagrad", state_per_row=1),
)
DENSE, ROWS = UpdateSpec(rule="dense", state_per_element=2), 10**7


def plan_for(update, stored="bfloat16", memory=None, **options):
    spec = TableSpec(name="user", rows=ROWS, cols=64, update=update, stored_dtype=stored)
    cluster = Cluster(world_size=1, ranks_per_host=1, memory=memory, kernel="auto")
    return make_plan([spec], cluster, {"user": TableOptions(**{"storage": "device"} | options)})


def test_the_option_has_one_value_in_several_spellings():
    assert {TableOptions(dtype=x).dtype for x in ("bf16", "BFloat16", torch.bfloat16)} == {"bf16"}
    assert parse_options("{user: {dtype: bfloat16}}") == {"user": TableOptions(dtype="bf16")}
    for bad in ("fp16", "float32", torch.float16, 16, True, ""):
        with pytest.raises(ValueError, match="dtype must be 'bf16', or unset"):
            TableOptions(dtype=bad)


def test_with_row_wise_adagrad_a_table_takes_a_quarter():
    plan = plan_for(ROW_WISE)
    assert (plan.memory(0).weights, plan.memory(0).optimizer_state) == (ROWS * 128, ROWS * 4)
    assert plan.snapshot_bytes(0) == ROWS * 132
    assert plan.memory(0).total / plan_for(ADAGRAD, None).memory(0).total == pytest.approx(0.258, abs=0.001)
    assert plan.tables["user"].kernel == "torch"
    assert "10,000,000 x 64 bf16  1.2 GiB" in str(plan)


def test_a_cache_holds_half_size_rows_and_a_dense_step_needs_a_copy():
    assert plan_for(ROW_WISE, storage="disk").memory(0).cache == ROWS // 5 * 128
    assert plan_for(DENSE).memory(0).buffers - plan_for(DENSE, None).memory(0).buffers == ROWS * 256


@pytest.mark.parametrize(
    ("update", "stored", "helps"), [(ADAGRAD, None, 1), (ADAGRAD, "bfloat16", 0), (DENSE, None, 0)]
)
def test_it_is_suggested_where_it_would_help(update, stored, helps):
    with pytest.raises(DoesNotFitError) as error:
        plan_for(update, stored, memory=2**30)
    assert str(error.value).count("dtype='bf16'") == helps


def test_it_is_not_suggested_for_a_table_too_small_to_matter():
    sizes = {"user": ROWS, "country": 250}
    specs = [TableSpec(name=name, rows=rows, cols=64, update=ADAGRAD) for name, rows in sizes.items()]
    with pytest.raises(DoesNotFitError) as error:
        make_plan(specs, Cluster(world_size=1, ranks_per_host=1, memory=2**20), {})
    advice = str(error.value).partition("What would help")[2]
    assert "halves the rows, for user" in advice and "country" not in advice


def test_a_plan_file_names_it_only_where_it_is_set():
    plan = plan_for(ROW_WISE)
    assert ShardingPlan.from_dict(plan.to_dict()) == plan
    assert "stored_dtype" not in plan_for(ROW_WISE, None).to_dict()["tables"]["user"]


def test_in_a_table_list_dtype_stays_the_models(tmp_path):
    def read(settings):
        (tmp_path / "tables.yaml").write_text(f"- {{name: a, rows: 10, cols: 4, {settings}}}")
        (spec,), _ = read_tables(tmp_path / "tables.yaml", ADAGRAD)
        return spec.dtype, spec.stored_dtype

    assert read("dtype: bf16") == ("bfloat16", None)
    assert read("stored_dtype: bf16") == ("float32", "bfloat16")
    with pytest.raises(ValueError, match="stored_dtype must be 'bf16'"):
        read("stored_dtype: fp16")
    with pytest.raises(ValueError, match="stored_dtype is for a float32 table"):
        read("stored_dtype: bf16, dtype: fp64")


def test_disk_is_advised_only_where_it_would_be_accepted():
    for update, is_advised in ((ADAGRAD, True), (DENSE, False)):
        with pytest.raises(DoesNotFitError) as refusal:
            plan_for(update, None, memory=1 << 30)
        assert ("- storage='disk' for user" in str(refusal.value)) == is_advised


def test_the_report_suggests_it_for_an_offloaded_table():
    assert "dtype='bf16' would halve the rows of 1 offloaded table" in str(plan_for(ADAGRAD, None, storage="disk"))
    assert "would halve" not in f"{plan_for(ADAGRAD, storage='disk')} {plan_for(ADAGRAD, None)}"
