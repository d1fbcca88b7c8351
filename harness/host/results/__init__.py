"""From stored runs to results: evaluations, videos, exports and reports."""
