// Geometry of positions, which are `[latitude, longitude]` in degrees.

/** Shifts longitudes by 360° where needed, so that a line across the antimeridian stays short. */
export function unwrapLine(positions) {
  const crossesAntimeridian = (position) => Math.abs(position[1] - positions[0][1]) > 180;
  if (!positions.some(crossesAntimeridian)) return positions;
  const shift = positions[0][1] > 0 ? 360 : -360;
  return positions.map((position) =>
    crossesAntimeridian(position) ? [position[0], position[1] + shift] : position,
  );
}

/** Returns the bounding box of all `lines`, or null if they have no position. */
export function computeBounds(lines) {
  let south = Infinity;
  let west = Infinity;
  let north = -Infinity;
  let east = -Infinity;
  for (const line of lines) {
    for (const position of line) {
      south = Math.min(south, position[0]);
      north = Math.max(north, position[0]);
      west = Math.min(west, position[1]);
      east = Math.max(east, position[1]);
    }
  }
  return south <= north ? L.latLngBounds([south, west], [north, east]) : null;
}

/**
 * Returns a predicate for whether a line's bounding box overlaps `bounds`. It is true for a line
 * that crosses `bounds` with both ends outside. It allocates nothing, as it runs for every set.
 */
export function createOverlapTest(bounds) {
  const { lat: south, lng: west } = bounds.getSouthWest();
  const { lat: north, lng: east } = bounds.getNorthEast();
  const isNorthOfSouthEdge = (position) => position[0] >= south;
  const isSouthOfNorthEdge = (position) => position[0] <= north;
  const isEastOfWestEdge = (position) => position[1] >= west;
  const isWestOfEastEdge = (position) => position[1] <= east;
  return (line) =>
    line.some(isNorthOfSouthEdge) &&
    line.some(isSouthOfNorthEdge) &&
    line.some(isEastOfWestEdge) &&
    line.some(isWestOfEastEdge);
}
