// The land layer. It draws square cells: coarse ones for the world, then detailed ones over them.

const WATER_COLOR = "#d6e8f1";
const LAND_COLOR = "#f4f0e1";
const SHORELINE_COLOR = "#a9a48d";
const MIN_DETAIL_ZOOM = 7;
const MIN_SHORELINE_ZOOM = 3; // Below this zoom, the stroke would also show the cell edges.
const TILE_PIXELS = 512;

/** Decodes Google's encoded polyline format, in which each delta is a multiple of `unitDegrees`. */
function decodePolyline(text, unitDegrees) {
  let index = 0;

  function readDelta() {
    let value = 0;
    let shift = 0;
    let chunk;
    do {
      chunk = text.charCodeAt(index++) - 63;
      value |= (chunk & 31) << shift;
      shift += 5;
    } while (chunk >= 32);
    const signedValue = value & 1 ? ~(value >> 1) : value >> 1;
    return signedValue * unitDegrees;
  }

  const positions = [];
  let latitude = 0;
  let longitude = 0;
  while (index < text.length) {
    latitude += readDelta();
    longitude += readDelta();
    positions.push([latitude, longitude]);
  }
  return positions;
}

/** Returns pixel coordinates at zoom 0. */
function projectPosition([latitude, longitude]) {
  return L.CRS.EPSG3857.latLngToPoint(L.latLng(latitude, longitude), 0);
}

function computeCellExtent({ west, south, size }) {
  return L.bounds(projectPosition([south + size, west]), projectPosition([south, west + size]));
}

/** The path is relative to the cell's corner: world coordinates exceed a canvas's precision. */
function buildLandPath(cell) {
  const path = new Path2D();
  for (const ring of cell.land) {
    const positions = decodePolyline(ring, cell.unit);
    const points = positions.map((position) => projectPosition(position).subtract(cell.extent.min));
    path.moveTo(points[0].x, points[0].y);
    for (const { x, y } of points) path.lineTo(x, y);
    path.closePath();
  }
  return path;
}

function drawCell(context, cell, tileOrigin, scale) {
  const cellOrigin = cell.extent.min.subtract(tileOrigin).multiplyBy(scale);
  const clipStart = cellOrigin.round();
  const clipEnd = cell.extent.max.subtract(tileOrigin).multiplyBy(scale).round();
  const clipSize = clipEnd.subtract(clipStart);
  cell.path ??= buildLandPath(cell);

  context.save();
  context.beginPath();
  context.rect(clipStart.x, clipStart.y, clipSize.x, clipSize.y);
  context.clip();
  context.fillStyle = WATER_COLOR;
  context.fillRect(0, 0, TILE_PIXELS, TILE_PIXELS);

  context.transform(scale, 0, 0, scale, cellOrigin.x, cellOrigin.y);
  context.fillStyle = LAND_COLOR;
  context.fill(cell.path);
  if (scale >= 2 ** MIN_SHORELINE_ZOOM) {
    context.strokeStyle = SHORELINE_COLOR;
    context.lineWidth = 0.9 / scale;
    context.lineJoin = "round";
    context.stroke(cell.path);
  }
  context.restore();
}

export const CoastlineLayer = L.GridLayer.extend({
  options: {
    tileSize: TILE_PIXELS,
    noWrap: true,
    attribution: "Coast: GSHHG. Towns: GeoNames",
  },

  initialize() {
    this.cells = [];
  },

  /** Later cells are drawn over earlier ones. */
  addCells(cells) {
    for (const cell of cells) this.cells.push({ ...cell, extent: computeCellExtent(cell) });
    this.redraw();
  },

  createTile({ x, y, z: zoom }) {
    const canvas = document.createElement("canvas");
    canvas.width = TILE_PIXELS * devicePixelRatio;
    canvas.height = canvas.width;
    const context = canvas.getContext("2d");
    context.scale(canvas.width / TILE_PIXELS, canvas.height / TILE_PIXELS);

    const scale = 2 ** zoom;
    const tileOrigin = L.point(x, y).multiplyBy(TILE_PIXELS / scale);
    const tileEnd = L.point(x + 1, y + 1).multiplyBy(TILE_PIXELS / scale);
    const tileExtent = L.bounds(tileOrigin, tileEnd);
    for (const cell of this.cells) {
      const isVisibleAtZoom = cell.size > 1 || zoom >= MIN_DETAIL_ZOOM;
      if (isVisibleAtZoom && cell.extent.overlaps(tileExtent))
        drawCell(context, cell, tileOrigin, scale);
    }
    return canvas;
  },
});
