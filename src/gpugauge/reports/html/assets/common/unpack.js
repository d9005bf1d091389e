// The reverse of the pack functions of page.py.

function inflate(base64) {
  const bytes = Uint8Array.fromBase64?.(base64) ?? bytesOf(atob(base64));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
}

function bytesOf(text) {
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return bytes;
}

/** The header, with each of its `columns` as a PackedColumn. */
async function unpackColumns(base64) {
  const bytes = new Uint8Array(await inflate(base64).arrayBuffer());
  let at = bytes.indexOf(10) + 1;
  const header = JSON.parse(new TextDecoder().decode(bytes.subarray(0, at)));
  for (const [name, { rows, width }] of Object.entries(header.columns)) {
    header.columns[name] = new PackedColumn(bytes.subarray(at, (at += rows * width)), rows, width);
  }
  return header;
}

/** Most columns are read only for the slice in hand, so none is decoded until it is asked for. */
class PackedColumn {
  constructor(planes, rows, width) {
    Object.assign(this, { planes, rows, width });
  }

  /** NaN if it is unknown. */
  get(row) {
    const { planes, rows, width } = this;
    if (width === 0) return NaN;
    let half = 0;
    for (let plane = width - 1; plane > 0; plane--) half = half * 256 + planes[plane * rows + row];
    half = half * 128 + (planes[row] >> 1);
    return planes[row] & 1 ? half : half ? -half : NaN;
  }

  all(ArrayType = Float64Array) {
    const values = new ArrayType(this.rows);
    for (let row = 0; row < this.rows; row++) values[row] = this.get(row);
    return values;
  }
}
