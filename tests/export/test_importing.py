import gguf
import numpy as np
import planted
import pytest
import tiny

from trimtab.core.errors import BadInput
from trimtab.export import refuse_unless_held


def test_a_control_vector_from_block_zero_is_read_and_only_its_export_is_refused(tmp_path, weights, home):
    vectors = 0.25 * np.eye(3, tiny.WIDTH, dtype=np.float32)
    writer = gguf.GGUFWriter(tmp_path / "from_zero.gguf", "controlvector")
    for block, vector in enumerate(vectors):
        writer.add_tensor(f"direction.{block}", vector)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    planted.write_csv(tmp_path / "prompts.csv", [{"prompt": row["prompt"]} for row in planted.rows(40)])
    keys = {"data": None, "direction": "from_zero.gguf", "prompts": "prompts.csv"}
    study = planted.write_study(tmp_path, weights, steer={"strengths": [1], "kl_budget": 100}, **keys)

    run = planted.built(study, home, "choice")
    edit = run.verified("choice").edit
    assert [step.layer for step in edit.steps] == [1, 2, 3]
    np.testing.assert_allclose([step.beta @ step.write for step in edit.steps], vectors, atol=1e-6)
    with pytest.raises(BadInput, match="cannot add before layer 2"):
        refuse_unless_held("gguf", edit, run.ctx.locate(run.study.model))
