-- What time costs at a price an hour, $.
CREATE MACRO usd_for(price_per_hour, seconds) AS price_per_hour / 3600 * seconds
