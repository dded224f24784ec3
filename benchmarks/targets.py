"""What each of run.py's figures is held to."""

from typing import Any

TARGETS = {
    "cpu": {
        "tail_paper_fp32": 1.6,
        "tail_paper_o2": 2,
        "tail_narrow_fp32": 3,
        "tail_bandwidth_fraction": 0.85,
        "step_host_bound": 4,
        "step_stock_layers_o1": 1.7,
        "step_stock_layers_o2": 2.5,
        "step_small_fp32": 2,
        "step_paper_fp32": 1.2,
        "overlap_fraction": 0.85,
        "step_sharded_vs_fsdp2": 1.3,
        "step_sharded_vs_deepspeed": 1.3,
        "tail_compact_vs_bitsandbytes": 2,
    },
    "cuda": {
        "tail_paper_fp32": 3,
        "tail_paper_o2": 3,
        "tail_paper_compact": 3,
        "tail_paper_compact_vs_full": 1,
        "tail_bandwidth_fraction": 0.85,
        "step_paper_fp32": 1.5,
        "step_paper_half": 1.5,
        "step_captured": 3,
        "step_captured_vs_compiled": 1,
    },
}

FLOORS = {"save_stall_vs_dcp": 2, "fewest_blocks": 132, "wide_access_fraction": 0.9}

CEILINGS = {
    "operators_flowavenet": 4000,
    "operators_waveglow": 2200,
    "save_stall_copies": 2,
    "save_stall_copies_o2": 2,
    "save_stall_copies_sharded": 1.5,
    "save_peak_over_step": 1.1,
    "resume_peak_over_step": 1.1,
    "end_peak_over_step": 1.1,
    "resume_read_shares": 1.05,
    "loss_scale_step_time": 1.02,
    "rescue_step_time": 1.01,
    "step_shares_time": 1.03,
    "step_shares_time_8": 1.08,
    "recovery_seconds": 2,
    "state_bytes_compact": 8.3,
    "state_bytes_zero2_8": 4.15,
    "state_bytes_zero2_compact_8": 3.2,
    "sharded_traffic": 1.05,
    "step_paper_recompute_peak_bytes": 3650 * 2**20,
    "step_recompute_time": 1.35,
    "recompute_clip_fraction": 0.2,
    "elementwise_gigabytes": 22,
    "graph_nodes": 2000,
    "registers_update": 64,
    "registers_update_spilled_bytes": 0,
    "registers_update_compact": 96,
    "registers_update_compact_spilled_bytes": 0,
}

# Half weights and gradients take 4 bytes a parameter; masters and two moments take 12, over N.
STATE_BYTES = {
    "state_bytes_unsharded": 4 + 12,
    "state_bytes_sharded_2": 4 + 12 / 2,
    "state_bytes_sharded_3": 4 + 12 / 3,
    "state_bytes_remainder": 4 + 10,
    "state_bytes_remainder_sharded_2": 4 + 10 / 2,
    "state_bytes_compact_sharded_2": 4 + 4.3 / 2,
}


def judge(key: str, value: float, device: str) -> dict[str, Any]:
    if key in STATE_BYTES:
        return {"target": STATE_BYTES[key], "met": abs(value / STATE_BYTES[key] - 1) <= 0.05}
    if key in CEILINGS:
        return {"target": CEILINGS[key], "met": value <= CEILINGS[key]}
    floors = FLOORS | TARGETS[device]
    if key in floors:
        return {"target": floors[key], "met": value >= floors[key]}
    return {}
