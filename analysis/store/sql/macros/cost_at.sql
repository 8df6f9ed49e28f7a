-- cost_at(price): the rows of `cost`, at your own $ an hour for the whole deployment.
CREATE MACRO cost_at(price) AS TABLE
SELECT * EXCLUDE (for_tokens) REPLACE (
    price::DOUBLE AS price_per_hour,
    usd_for(price, seconds) AS usd,
    per_million(for_tokens, output_tokens) AS usd_per_m_output,
    per_million(for_tokens * input_share, prompt_tokens) AS split_usd_per_m_input,
    per_million(for_tokens * (1 - input_share), output_tokens) AS split_usd_per_m_output
)
FROM (SELECT *, CASE WHEN status = 'complete' THEN usd_for(price, seconds) END AS for_tokens FROM cost)
