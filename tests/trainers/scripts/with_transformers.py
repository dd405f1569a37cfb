from common import RESUMES, ROWS, compare, examples, placed, seed, weights
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

CONFIG = {"vocab_size": ROWS, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2, "tie_word_embeddings": False}


class Preemption(TrainerCallback):
    def on_save(self, args, state, control, **others):
        control.should_training_stop = True


def train(way):
    seed()
    model = placed(GPT2LMHeadModel(GPT2Config(**CONFIG, bos_token_id=0, eos_token_id=0)), way)
    before = weights(model)
    settings = TrainingArguments(
        way,
        use_cpu=True,
        max_steps=8,
        save_steps=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.02,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in examples(64)]
    trainer = Trainer(model, settings, train_dataset=data, callbacks=[Preemption()])
    trainer.train(resume_from_checkpoint=True if RESUMES else None)
    assert trainer.state.global_step == (8 if RESUMES else 4)
    trainer.save_model(f"{way} model")
    return before, weights(model)


compare(train)
