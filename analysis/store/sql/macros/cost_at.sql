-- cost_at(price): the rows of `cost`, at your own $ an hour for the whole deployment.
CREATE MACRO cost_at(price) AS TABLE
SELECT * REPLACE (
    price::DOUBLE AS price_per_hour,
    price / 3600 * seconds AS usd,
    price / 3600 * seconds / nullif(output_tokens, 0) * 1e6 AS usd_per_m_output,
    price / 3600 * seconds * input_share / nullif(prompt_tokens, 0) * 1e6 AS split_usd_per_m_input,
    price / 3600 * seconds * (1 - input_share) / nullif(output_tokens, 0) * 1e6 AS split_usd_per_m_output
)
FROM cost
