"""Generate a raw pair of tables: bank accounts, 2% of them fraudulent, and the transactions between them.

Both have empty cells, dates and heavy tails. The transactions also have an id, free text and a flag that gives the
accounts' labels away. No single column tells the classes apart: honest accounts have each trait too, only less often.
"""

import numpy as np
import pandas as pd

POSITIVE_SHARE = 0.02
CHANNELS = np.array(["card", "transfer", "cash", "wire", "crypto"])
FIRST_DAY = np.datetime64("2025-01-01T00:00:00")


def blank_cells(rng, values, share):
    return pd.Series(values).mask(rng.random(len(values)) < share)


def generate_tables(account_count, seed, transactions_per_account=10):
    """The accounts and the transactions."""
    rng = np.random.default_rng(seed)
    is_fraud = rng.permutation(account_count) < round(POSITIVE_SHARE * account_count)

    def draw_trait(fraud_share, honest_share):
        return rng.random(account_count) < np.where(is_fraud, fraud_share, honest_share)

    is_new, is_brief, is_collector = draw_trait(0.6, 0.15), draw_trait(0.6, 0.1), draw_trait(0.5, 0.08)
    sends_large, sends_abroad = draw_trait(0.6, 0.1), draw_trait(0.5, 0.1)
    income = rng.lognormal(10.3, 0.9, account_count)
    days_open = np.where(is_new, rng.exponential(120, account_count), rng.uniform(0, 5000, account_count))
    ids = np.char.add("A", (rng.permutation(account_count) + 10_000_000).astype(str))
    accounts = pd.DataFrame(
        {
            "id": ids,
            "opened": blank_cells(rng, (FIRST_DAY.astype("M8[D]") - days_open.astype(int)).astype(str), 0.03),
            "age": blank_cells(rng, rng.normal(45 - 5 * is_fraud, 14).clip(18, 95).round(), 0.1),
            "income": blank_cells(rng, income.round(), np.where(is_fraud, 0.35, 0.2)),
            "balance": (rng.standard_t(1.5, account_count) * 800 + income / 20).round(2),
            "country": blank_cells(rng, rng.choice(["DE", "FR", "GB", "NL", "PL", "ES"], account_count), 0.02),
            "verified": draw_trait(0.65, 0.85),
            "label": is_fraud.astype(int),
        }
    )

    count = transactions_per_account * account_count
    activity = rng.lognormal(0, 0.9, account_count)
    popularity = activity * rng.lognormal(0, 0.6, account_count) * np.where(is_collector, 3, 1)
    source = rng.choice(account_count, count, p=activity / activity.sum())
    target = rng.choice(account_count, count, p=popularity / popularity.sum())
    is_in_ring = is_fraud[source] & (rng.random(count) < 0.1)
    target[is_in_ring] = rng.choice(np.flatnonzero(is_fraud), is_in_ring.sum())
    duration = np.where(is_brief, rng.uniform(5, 60, account_count), 365)
    days = (rng.random(account_count) * (365 - duration))[source] + rng.random(count) * duration[source]
    scale = (np.sqrt(income) / 4 * np.where(sends_large, 4, 1))[source] * np.where(is_collector, 0.5, 1)[target]
    channel = np.where(
        sends_abroad[source] & (rng.random(count) < 0.4),
        rng.choice(CHANNELS[3:], count),
        rng.choice(CHANNELS, count, p=[0.5, 0.3, 0.12, 0.06, 0.02]),
    )
    transactions = pd.DataFrame(
        {
            "transaction_id": rng.permutation(count) + 700_000_000,
            "from_account": ids[source],
            "to_account": ids[target],
            "amount": blank_cells(rng, (scale * (rng.pareto(1.5, count) + 0.1)).round(2), 0.02),
            "time": blank_cells(rng, (FIRST_DAY + (days * 86_400).astype(int)).astype(str), 0.01),
            "channel": blank_cells(rng, channel, 0.01),
            "memo": np.char.add("payment for order no. ", rng.integers(10**7, size=count).astype(str)),
            "chargeback": (is_fraud[source] & (rng.random(count) < 0.7)).astype(int),
        }
    )
    return accounts, transactions


def write_tables(directory, account_count, seed):
    """Write the tables as CSV files, and return their paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = directory / "accounts.csv", directory / "transactions.csv"
    for table, path in zip(generate_tables(account_count, seed), paths, strict=True):
        table.to_csv(path, index=False)
    return paths
