"""Parses typed positions and distances."""

import re

from app.domain.positions import METRES_PER_NAUTICAL_MILE, Position
from app.errors import ConfigurationError
from app.reports.parsing import MAX_INPUT_LENGTH, InvalidInputError, quote_input

_MAX_DISTANCE_NM = 500
_POSITION_FORMAT_HINT = (
    "Give the latitude and then the longitude, as in 43.5,-69.25 or 43 30.0 N 69 15.0 W."
)
_POSITION_TOKEN_PATTERN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)|[NSEW,]")
_POSITION_SYMBOL_PATTERN = re.compile(
    r"DEG(?:REES)?|MIN(?:UTES)?|[\s°º˚'\"\u2018\u2019\u201c\u201d\u2032\u2033\u00b4:()\[\]]"
)
_METRES_PER_UNIT = {
    **dict.fromkeys(("", "nm", "nmi", "nauticalmile", "nauticalmiles"), METRES_PER_NAUTICAL_MILE),
    **dict.fromkeys(("m", "metre", "metres", "meter", "meters"), 1),
    "km": 1000,
}


def parse_position(label: str, text: str) -> Position:
    """Parse degrees, with optional minutes and seconds, and with signs or hemisphere letters."""
    try:
        position, _ = _parse_coordinates(text)
    except InvalidInputError as error:
        raise ConfigurationError(
            f"{label} {quote_input(text)} is not a position: {error}. {_POSITION_FORMAT_HINT}"
        ) from None
    return position


def is_longitude_unsigned(text: str) -> bool:
    """Return whether a valid position has no +, -, E or W on its longitude."""
    _, longitude_tokens = _parse_coordinates(text)
    return not any(token[0] in "+-EW" for token in longitude_tokens)


def _parse_coordinates(text: str) -> tuple[Position, list[str]]:
    """Return the position, and the tokens of its longitude."""
    if len(text) > MAX_INPUT_LENGTH:
        raise InvalidInputError(f"it is over {MAX_INPUT_LENGTH} characters long")

    # A comma between digits is a decimal comma or a separator, so both interpretations are tried.
    spellings = [text] if "." in text else [text, re.sub(r"(?<=\d),(?=\d)", ".", text)]
    interpretations = {}
    errors = []
    for spelling in spellings:
        try:
            latitude_tokens, longitude_tokens = _split_coordinates(_tokenize_position(spelling))
            latitude = _parse_angle(latitude_tokens, "latitude", "NS", max_degrees=90)
            longitude = _parse_angle(longitude_tokens, "longitude", "EW", max_degrees=180)
        except InvalidInputError as error:
            errors.append(error)
        else:
            interpretations[latitude, longitude] = longitude_tokens
    if not interpretations:
        raise errors[0]
    if len(interpretations) > 1:
        raise InvalidInputError("its comma can be a decimal comma or a separator")
    return interpretations.popitem()


def _tokenize_position(text: str) -> list[str]:
    normalized = re.sub("[\u2212\u2013]", "-", text.upper())
    normalized = re.sub("[;/]", ",", normalized)
    normalized = re.sub("NORTH|SOUTH|EAST|WEST", lambda word: word[0][0], normalized)
    if re.search("[NS]", normalized):
        # Notices to mariners write 43-30.0N.
        normalized = re.sub(r"(?<=\d)-(?=\d)", " ", normalized)
    normalized = _POSITION_SYMBOL_PATTERN.sub(" ", normalized)
    if _POSITION_TOKEN_PATTERN.sub("", normalized).strip() or re.search(r"\.\d*\.", normalized):
        raise InvalidInputError("it contains something other than numbers and N, S, E or W")
    return _POSITION_TOKEN_PATTERN.findall(normalized)


def _split_coordinates(tokens: list[str]) -> tuple[list[str], list[str]]:
    """Return the tokens of the latitude and of the longitude."""
    letter_indexes = [index for index, token in enumerate(tokens) if token.isalpha()]
    comma_count = tokens.count(",")
    if comma_count == 1:
        split_index = tokens.index(",")
        tokens = [token for token in tokens if token != ","]
    elif comma_count == 0 and len(letter_indexes) == 2:
        are_letters_leading = letter_indexes[0] == 0
        split_index = letter_indexes[1] if are_letters_leading else letter_indexes[0] + 1
    elif comma_count == 0 and not letter_indexes and len(tokens) in (2, 4, 6):
        split_index = len(tokens) // 2
    else:
        raise InvalidInputError("it cannot be split into a latitude and a longitude")

    first, second = tokens[:split_index], tokens[split_index:]
    is_longitude_first = {"E", "W"}.intersection(first) and {"N", "S"}.intersection(second)
    return (second, first) if is_longitude_first else (first, second)


def _parse_angle(tokens: list[str], name: str, hemispheres: str, max_degrees: int) -> float:
    positive_letter, negative_letter = hemispheres[0], hemispheres[1]
    letters = [token for token in tokens if token.isalpha()]
    numbers = [token for token in tokens if not token.isalpha()]
    if letters not in ([], [positive_letter], [negative_letter]):
        raise InvalidInputError(f"the {name} takes one of {positive_letter} and {negative_letter}")
    has_inner_fraction = any("." in number for number in numbers[:-1])
    has_inner_sign = any(number[0] in "+-" for number in numbers[1:])
    if not 1 <= len(numbers) <= 3 or has_inner_fraction or has_inner_sign:
        raise InvalidInputError(f"the {name} is not degrees, minutes and seconds")
    if any(float(number) >= 60 for number in numbers[1:]):
        raise InvalidInputError("minutes and seconds must be under 60")

    has_minus = numbers[0].startswith("-")
    if has_minus and positive_letter in letters:
        raise InvalidInputError(f"the {name} has both a minus and {positive_letter}")
    degrees = sum(abs(float(number)) / 60.0**index for index, number in enumerate(numbers))
    if degrees > max_degrees:
        raise InvalidInputError(f"the {name} is over {max_degrees} degrees")
    return -degrees if has_minus or negative_letter in letters else degrees


def parse_distance_nm(label: str, text: str) -> float:
    """Parse a distance in nautical miles, or in metres or kilometres if `text` names the unit."""
    compact = "".join(text.lower().split())
    # A comma before exactly three digits could separate thousands, so it is left to be rejected.
    compact = re.sub(r"(?<=^0),|,(?!\d{3}\b|\d{3}[a-z])", ".", compact)
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)([a-z]*)", compact)
    metres = float(match[1]) * _METRES_PER_UNIT.get(match[2], 0) if match else 0
    distance_nm = metres / METRES_PER_NAUTICAL_MILE
    if not 0 < distance_nm <= _MAX_DISTANCE_NM:
        raise ConfigurationError(
            f"{label} {quote_input(text)} is not a distance above 0 and up to "
            f"{_MAX_DISTANCE_NM} nautical miles. Write it as in 0.5, 500 m or 2 km."
        )
    return distance_nm
