"""Exchanging arrays with other libraries."""
