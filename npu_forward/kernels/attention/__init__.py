"""Attention over a paged cache: one kernel for prefill and decode, causal or not."""
