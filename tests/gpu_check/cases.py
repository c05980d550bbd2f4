"""The tests that run where the whole suite would take too long. `{}` stands for the backend."""

SPARSE = "tests/contract/test_against_reference.py::test_"
DENSE = "tests/contract/test_dense_masks.py::test_"
AGGREGATE = "tests/contract/test_aggregate.py::test_"
HUBS = SPARSE + "hubs_of_targets_and_sources"
DENSE_OPTIONS = DENSE + "a_mask_for_each_sample_with_every_option"
SAVED_SUMS = "tests/contract/test_saved_sums.py::test_saved_sums_replace_the_walk_over_targets"
LAYER = "tests/contract/test_gpu_layer.py::test_kernels_read_and_write_the_columns_of_one_product"
SORTED_HUBS = "tests/contract/test_edge_sort.py::test_hubs_on_either_side[{}-hubs2-100-True]"
PROGRAM = "tests/contract/test_programs.py::test_"
SELF_CHECK = "tests/contract/test_self_check.py::test_"
ALL_HUBS = [
    *(
        f"{HUBS}[{{}}-{kind}-{score}]"
        for kind in ("plain", "everything")
        for score in ("gat", "gatv2", "dot")
    ),
    HUBS + "[{}-half-gat]",
]

# Each dtype, shape and set of terms is a new kernel for each pass, and takes Triton seconds to compile.
# On a GPU, the stage prints how many these compile.
REHEARSED = [
    SPARSE + "any_heads_and_width[{}-8-8-gat]",
    DENSE + "any_heads_and_width[{}-4-16-gat]",
    AGGREGATE + "dtypes[{}-torch.float32-weighted-max]",
    SPARSE + "any_heads_and_width[{}-8-8-dot]",
    LAYER + "[{}-full-gatv2]",
    PROGRAM + "formulas_keep_the_rounding_bound[{}-san-torch.float32]",
    SELF_CHECK + "a_wrong_attention_kernel_fails[saved sums-{}]",
]
TRITON = [
    *REHEARSED,
    LAYER + "[{}-bare-additive]",
    LAYER + "[{}-full-dot]",
    SORTED_HUBS,
    "tests/contract/test_gpu_masks.py::test_pygats_empty_rows_attend_to_all_nodes[{}-stock-tensor]",
    PROGRAM + "every_step_matches_the_reference[{}-hubs]",
    SPARSE + "any_heads_and_width[{}-8-8-gatv2]",
    SPARSE + "any_heads_and_width[{}-8-32-gat]",
    SPARSE + "any_heads_and_width[{}-8-32-dot]",
    SPARSE + "any_heads_and_width[{}-1-7-gat]",
    SPARSE + "any_heads_and_width[{}-6-121-gatv2]",
    SPARSE + "every_dtype_with_dropout[{}-8-8-torch.bfloat16-gat]",
    SPARSE + "every_dtype_with_dropout[{}-8-8-torch.float16-gatv2]",
    SPARSE + "every_dtype_with_dropout[{}-2-32-torch.bfloat16-dot]",
    SPARSE + "every_dtype_with_dropout[{}-3-20-torch.float64-gat]",
    SPARSE + "all_edge_terms_and_returned_attention[{}-torch.float32-gat]",
    SPARSE + "all_edge_terms_and_returned_attention[{}-torch.bfloat16-gatv2]",
    *ALL_HUBS,
    SPARSE + "a_hub_whose_first_chunks_are_masked",
    SPARSE + "a_graph_of_many_tasks",
    SPARSE + "scores_in_the_thousands[{}-8]",
    SPARSE + "any_strides[{}-misaligned-gat]",
    DENSE + "any_heads_and_width[{}-4-16-gatv2]",
    DENSE + "any_heads_and_width[{}-2-121-gat]",
    DENSE_OPTIONS + "[{}-torch.float32-gatv2]",
    DENSE_OPTIONS + "[{}-torch.float64-gat]",
    DENSE_OPTIONS + "[{}-torch.float16-gatv2]",
    DENSE_OPTIONS + "[{}-torch.bfloat16-gat]",
    DENSE_OPTIONS + "[{}-torch.float32-dot]",
    DENSE + "any_density[{}-0.5-(2,)-0.05-gat]",
    DENSE + "large_scores[{}-0.2-1000]",
    SAVED_SUMS + "[8-8-0.0-torch.float32-{}]",
    AGGREGATE + "dtypes[{}-torch.bfloat16-weighted-mean]",
    AGGREGATE + "long_rows",
]

# Small problems that reach every pass, the merges of hubs, partial packs and wide heads.
MEMCHECK = [
    *ALL_HUBS,
    SPARSE + "any_heads_and_width[{}-1-7-gat]",
    SPARSE + "any_heads_and_width[{}-6-121-gatv2]",
    SPARSE + "any_heads_and_width[{}-4-256-gat]",
    SPARSE + "any_heads_and_width[{}-4-256-dot]",
    SPARSE + "every_dtype_with_dropout[{}-8-8-torch.bfloat16-gat]",
    SPARSE + "all_edge_terms_and_returned_attention[{}-torch.float64-gatv2]",
    SPARSE + "any_strides[{}-misaligned-gat]",
    SPARSE + "empty_dimensions[{}-edges-gat]",
    SAVED_SUMS + "[3-20-0.4-torch.float16-{}]",
    AGGREGATE + "long_rows",
    LAYER + "[{}-full-dot]",
    SORTED_HUBS,
]
# Triton's cache holds their kernels by then.
MEMCHECK_TRITON = [*REHEARSED[:6], HUBS + "[{}-everything-gatv2]", HUBS + "[{}-everything-dot]"]


def of(backend, cases):
    return [case.format(backend) for case in cases]
