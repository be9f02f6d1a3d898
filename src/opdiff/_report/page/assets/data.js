// Unpacks what packing.py wrote: one rank's ops, as columns of numbers and a list of texts.

const REPORT = JSON.parse(byId("report").textContent);
const LIBRARY = 2; // a frame's role
const ERRORS = {
  own_error: "Own error",
  inherited_error: "Inherited error",
  budget: "Budget",
  relative_l2: REPORT.estimated ? "Estimated difference" : "Difference",
};
const SHORT_TITLES = {
  own_error: "Own",
  inherited_error: "Inherited",
  budget: "Budget",
  relative_l2: REPORT.estimated ? "Estimate" : "Difference",
};

async function inflate(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).arrayBuffer();
}

// The lowest planes are left out where they are all zeros.
function fromPlanes(planes, size, length, kept) {
  const bytes = new Uint8Array(size * length);
  for (let plane = size - kept, from = 0; plane < size; plane++) {
    for (let to = plane; to < bytes.length; to += size) bytes[to] = planes[from++];
  }
  return size === 4 ? new Int32Array(bytes.buffer) : new Float64Array(bytes.buffer);
}

async function loadOps(part) {
  const buffer = await inflate(byId(`part-${part}`).textContent);
  let start = 4 + new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(buffer.slice(4, start)));
  const ops = new Ops(part, header.texts, header.sides);
  for (const [name, size, length, kept] of header.columns) {
    const [column, side] = name.split(".").reverse();
    (side ? ops[side] : ops)[column] = fromPlanes(
      new Uint8Array(buffer, start),
      size,
      length,
      kept,
    );
    start += kept * length;
  }
  return ops;
}

// One trace's columns: by row, by operand, by node of a stack, and by frame.
class Side {
  constructor(title, texts) {
    this.title = title;
    this.texts = texts;
  }

  has(row) {
    return this.index[row] >= 0;
  }

  // Innermost first.
  frames(row) {
    const found = [];
    for (let node = this.site[row]; node >= 0; node = this.caller[node])
      found.push(this.frame[node]);
    return found;
  }

  // For each node of a stack, its innermost frame outside torch, or -1.
  get sources() {
    if (!this.knownSources) {
      const found = (this.knownSources = new Int32Array(this.frame.length));
      this.frame.forEach((frame, node) => {
        found[node] = this.role[frame] === LIBRARY ? (found[this.caller[node]] ?? -1) : frame;
      });
    }
    return this.knownSources;
  }

  place(frame) {
    return `${this.texts[this.file[frame]]}:${this.line[frame]}`;
  }

  firstOperand(row) {
    let first = 0;
    for (let earlier = 0; earlier < row; earlier++) {
      if (this.has(earlier)) first += this.inputs[earlier] + this.outputs[earlier];
    }
    return first;
  }
}

class Ops {
  constructor(part, texts, sides) {
    this.part = part;
    this.texts = texts;
    const titles = sides.length > 1 ? ["Reference", "Candidate"] : ["Op"];
    this.sides = sides.map((side, at) => (this[side] = new Side(titles[at], texts)));
    const numbered = REPORT.findings.map((finding, number) => ({ ...finding, number }));
    this.findings = numbered.filter((finding) => finding.part === part);
  }

  get length() {
    return this.status.length;
  }

  // The candidate, unless only the reference ran this row.
  sideOf(row) {
    return this.candidate.has(row) ? this.candidate : this.reference;
  }

  text(column, row) {
    return this.texts[this[column][row]];
  }

  name(row) {
    return this.texts[this.sideOf(row).name[row]];
  }

  verdict(row) {
    return this.text("cause", row) || this.text("status", row);
  }

  // Above 1 an op is wrong. Unlike the own error, this is small where a result cancels to noise.
  get share() {
    return (this.knownShares ??= this.own_error.map((error, row) =>
      error === 0 ? 0 : error / this.budget[row],
    ));
  }

  // The names in ERRORS that some op has a figure for.
  get known() {
    const isKnown = (name) => this[name].some((value) => !Number.isNaN(value));
    return (this.knownErrors ??= Object.keys(ERRORS).filter(isKnown));
  }

  // A test of rows. Each distinct text and frame is searched only once.
  matching(word) {
    const [, key, digits] = word.match(/^(#|step:)(\d+)$/) ?? [];
    if (key === "#") return (row) => this.sides.some((side) => side.index[row] === +digits);
    if (key) return (row) => this.step[row] === +digits;
    const fits = (text) => text.normalize().toLowerCase().includes(word);
    const inText = this.texts.map(fits);
    const columns = [this.module, this.status, this.cause, this.phase];
    const onSides = this.sides.map((side) => {
      const inFrame = side.code.map((code, frame) => inText[code] || fits(side.place(frame)));
      const inSite = side.sources.map((frame) => inFrame[frame] ?? 0);
      return (row) => side.has(row) && (inText[side.name[row]] || inSite[side.site[row]]);
    });
    return (row) => columns.some((column) => inText[column[row]]) || onSides.some((on) => on(row));
  }
}
