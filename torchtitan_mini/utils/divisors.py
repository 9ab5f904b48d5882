"""The numbers that divide a size, as the degrees that work and as advice in a refusal."""


def divisors(number: int, most: int | None = None) -> list[int]:
    return [other for other in range(1, min(number, most or number) + 1) if number % other == 0]


def nearest_divisor(number: int, wanted: int, most: int | None = None) -> int:
    """Of two that are equally near, the smaller."""
    return min(divisors(number, most), key=lambda divisor: abs(divisor - wanted))
