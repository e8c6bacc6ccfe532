"""The benchmark `retention`: what each method learns and loses within one run."""
