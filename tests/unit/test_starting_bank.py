from retain_grpo import PromptMemoryBank
from retain_grpo.store.starting_bank import log_fit


def test_a_bank_whose_responses_the_context_shortened_is_named(caplog):
    bank, own = PromptMemoryBank(), PromptMemoryBank()
    bank.measured_with = {"n": 8}
    own.measured_with = {"n": 8}
    log_fit(bank, "bank.json", [], own)
    assert not caplog.text
    bank.measured_with["context"] = 4096
    log_fit(bank, "bank.json", [], own)
    assert "context of 4096 tokens" in caplog.text
