def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(text.strip().endswith(gold)) for text, gold in zip(solution_strs, ground_truths, strict=True)]
