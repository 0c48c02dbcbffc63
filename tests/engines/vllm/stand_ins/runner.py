"""The model runner's bookkeeping, for greedy decoding with no speculation.

A batch lays its requests' tokens end to end: `starts` bounds them, and `rows` gives each request's row in the
runner's lasting tables.
"""

from unittest import mock

import torch


def _tokens(rows, starts):
    """Return, for each token of the batch, its request's row and its place among that request's new tokens."""
    starts = starts[: len(rows) + 1].long()
    counts = starts.diff()
    offsets = torch.arange(int(starts[-1])) - starts[:-1].repeat_interleave(counts)
    return rows.long().repeat_interleave(counts), offsets


def gather_block_table(table, output, rows, lengths, padded_rows):
    in_use = torch.arange(table.shape[1]) < lengths[rows, None]
    output[: len(rows)] = table[rows] * in_use


def compute_slot_mapping(table, slots, rows, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    if enabled:
        row, _ = _tokens(rows, starts)
        position = positions[: len(row)]
        slots[: len(row)] = table[row, position // block_size] * block_size + position % block_size


def prepare_prefill_inputs(input_ids, drafters_lookahead, rows, starts, all_ids, prompt_lengths, computed):
    row, offset = _tokens(rows, starts)
    in_prompt = computed[row] < prompt_lengths[row]
    input_ids[: len(row)][in_prompt] = all_ids[row, computed[row] + offset][in_prompt]


def prepare_pos_seq_lens(rows, starts, computed, positions, lengths):
    row, offset = _tokens(rows, starts)
    positions[: len(row)] = computed[row] + offset
    lengths.zero_()[: len(rows)] = computed[rows] + starts[: len(rows) + 1].diff()


def prepare_mrope_positions(positions, prompt_positions, shifts, rows, starts, prompt_lengths, computed):
    row, offset = _tokens(rows, starts)
    place = computed[row] + offset
    in_prompt = prompt_positions.unflatten(0, (-1, len(positions)))[row, :, place].T
    positions[:, : len(row)] = torch.where(computed[row] < prompt_lengths[row], in_prompt, place + shifts[row])


def combine_sampled_and_draft_tokens(input_ids, rows, sampled, starts, lengths, prompt_lengths, *drafts):
    """Feeds each decoding request its last sample. Returns the tokens whose logits are wanted."""
    last = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prompt_lengths[rows]
    input_ids[last[decoding]] = sampled.flatten()[rows[decoding]].to(input_ids.dtype)
    return last


def post_update(rows, computed, last_sampled, penalty_counts, sampled, counts, rejected, starts, all_ids, lengths):
    computed[rows] += starts[: len(rows) + 1].diff()
    rows, tokens = rows[counts > 0], sampled[counts > 0, 0]
    last_sampled.view(-1)[rows] = tokens.to(last_sampled.dtype)
    all_ids[rows, lengths[rows]] = tokens.to(all_ids.dtype)
    lengths[rows] += 1


def get_prompt_logprobs_token_ids(count, starts, rows, computed, all_ids):
    row, offset = _tokens(rows, starts)
    return all_ids[row, computed[row] + offset + 1].long()


def gumbel_sample(logits, rows, temperatures, *noise):
    assert not temperatures[rows].any(), "only greedy decoding has a stand-in"
    return logits.argmax(-1)


def patches():
    for operator in (
        gather_block_table,
        compute_slot_mapping,
        prepare_prefill_inputs,
        prepare_pos_seq_lens,
        prepare_mrope_positions,
        combine_sampled_and_draft_tokens,
        post_update,
        get_prompt_logprobs_token_ids,
        gumbel_sample,
    ):
        yield mock.patch.object(torch.ops._C, f"{operator.__name__}_cpu", operator, create=True)
