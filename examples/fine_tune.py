"""Fine-tunes SmolLM2 with LoRA, quantizes it from memory, and asks the result in stock transformers.

    python examples/fine_tune.py

It needs peft and compressed-tensors.
"""

import logging

import pandas
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantize

STEPS, ROWS_IN_A_STEP = 12, 4


def conversation(order):
    return [
        {"role": "user", "content": f"Where is order {order}?"},
        {"role": "assistant", "content": f"Ahoy! Order {order} is at sea."},
    ]


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", out=None, overrides=()):
    torch.manual_seed(0)
    dataset = Dataset.from_list([{"messages": conversation(order)} for order in range(100, 400)])
    splits = dataset.train_test_split(0.2, seed=0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_alpha=32)).train()

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for rows in splits["train"].take(STEPS * ROWS_IN_A_STEP).iter(ROWS_IN_A_STEP):
        batch = tokenizer.apply_chat_template(rows["messages"], padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    # What is not quantized keeps its dtype, and the embeddings need no more than 16 bits.
    data = {"data": splits["train"], "eval_data": splits["test"]}
    run = quantize.run("int4", model.bfloat16(), tokenizer=tokenizer, **data, out=out, overrides=overrides)
    print(run, pandas.DataFrame(run.scores)[["task", "tokens", "kl", "top1_agreement"]], sep="\n")

    quantized = AutoModelForCausalLM.from_pretrained(run.checkpoint, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(conversation(742)[:1], add_generation_prompt=True, return_tensors="pt")
    tokens = quantized.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(answer := tokenizer.decode(tokens, skip_special_tokens=True))
    return run, answer


if __name__ == "__main__":
    logging.getLogger("quantize").addHandler(logging.StreamHandler())
    main()
