"""Each method's way from files to examples.

rmt_lm              corpus, windows
seq2seq_pretrain    parallel, vocabulary
moe_sft             chats, templates, instructions
prompt_t5_ddp       tasks, labels, examples
"""
