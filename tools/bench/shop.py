"""The tools that every target is given. The mock calls `look_up`; the rest are only on offer."""

from collections.abc import Awaitable, Callable
from typing import Literal

INSTRUCTIONS = "You answer for a shop. Look things up before you answer, and be brief."
FOUND = "Nothing is known of"


async def look_up(query: str) -> str:
    """Look something up."""
    return f"{FOUND} {query}."


async def find_order(number: str, with_items: bool = False) -> str:
    """Give the state of one of the customer's orders, and when it is due to arrive.

    Args:
        number: The order's number, as on the receipt.
        with_items: Whether to list what was ordered.
    """
    return f"Order {number} has shipped."


async def list_orders(state: Literal["open", "shipped", "returned"], limit: int = 10) -> str:
    """List the customer's orders, newest first.

    Args:
        state: Only orders in this state are listed.
        limit: The most orders to list.
    """
    return f"No order is {state}."


async def cancel_order(number: str, reason: str) -> str:
    """Cancel an order that has not shipped. Ask the customer before you do.

    Args:
        number: The order's number.
        reason: Why, in the customer's own words.
    """
    return f"Order {number} is cancelled."


async def refund(number: str, dollars: float, to: Literal["card", "credit"] = "card") -> str:
    """Refund all or part of an order.

    Args:
        number: The order's number.
        dollars: The amount, which is at most what was paid.
        to: Where the money goes.
    """
    return f"Refunded ${dollars} to the {to}."


async def change_address(number: str, street: str, city: str, postcode: str, country: str) -> str:
    """Send an order that has not shipped to another address.

    Args:
        number: The order's number.
        street: The street and the house number.
        city: The town or city.
        postcode: The postal code, as that country writes it.
        country: The country's two-letter code.
    """
    return f"Order {number} goes to {city}."


async def find_products(words: str, tags: list[str], most_dollars: float | None = None) -> str:
    """Search the catalogue.

    Args:
        words: What the customer is looking for.
        tags: Only products that have all of these are found.
        most_dollars: The highest price.
    """
    return f"No product matches {words}."


async def check_stock(products: list[str], postcode: str | None = None) -> str:
    """Say how many of each product are in stock.

    Args:
        products: Their ids in the catalogue.
        postcode: Count only the warehouse that serves this place.
    """
    return f"All {len(products)} are in stock."


async def book_return(number: str, products: list[str], day: str) -> str:
    """Have a courier collect products that the customer sends back.

    Args:
        number: The order's number.
        products: The ids of the products to collect.
        day: The day of the collection, as year-month-day.
    """
    return f"A courier comes on {day}."


async def open_ticket(title: str, details: str, urgency: Literal["low", "normal", "high"]) -> str:
    """Hand a problem that you cannot solve to the staff.

    Args:
        title: The problem, in one line.
        details: All that the staff need, so that they do not have to ask again.
        urgency: High only if money or a delivery is about to be lost.
    """
    return f"The staff will look into: {title}"


TEN_TOOLS: list[Callable[..., Awaitable[str]]] = [
    *(look_up, find_order, list_orders, cancel_order, refund),
    *(change_address, find_products, check_stock, book_return, open_ticket),
]
