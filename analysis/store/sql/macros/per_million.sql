-- $ per million tokens; null with none.
CREATE MACRO per_million(usd, tokens) AS usd / nullif(tokens, 0) * 1e6
