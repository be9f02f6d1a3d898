// Unpacks what packing.py wrote: one rank's ops, as columns of numbers and a list of texts.

const REPORT = JSON.parse(byId("report").textContent);
const LIBRARY = 2; // a frame's role
const PHASES = ["forward", "backward", "optimizer"];
const ERRORS = {
  own_error: "Own error",
  inherited_error: "Inherited error",
  budget: "Budget",
  compiled: "Compiled against eager",
  relative_l2: REPORT.estimated ? "Estimated difference" : "Difference",
};
const SHORT_TITLES = {
  own_error: "Own",
  inherited_error: "Inherited",
  budget: "Budget",
  compiled: "Compiled",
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

  isBlamed(row) {
    return this.cause[row] > 0 || this.repeats[row] >= 0;
  }

  verdict(row) {
    if (this.repeats[row] >= 0) return `${this.text("cause", this.repeats[row])} again`;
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
    const [, key, value] = word.match(/^(#(?=\d+$)|step:(?=\d+$)|phase:|module:)(.*)/) ?? [];
    if (key === "#") return (row) => this.sides.some((side) => side.index[row] === +value);
    if (key === "step:") return (row) => this.step[row] === +value;
    if (key === "phase:" || PHASES.includes(word))
      return (row) => this.text("phase", row) === (value ?? word);
    const folded = this.texts.map((text) => text.normalize().toLowerCase());
    if (key) {
      const isInside = folded.map((path) => `${path}.`.startsWith(`${value}.`));
      return (row) => isInside[this.module[row]];
    }
    // A number is matched whole, so that `blocks.1` does not find `blocks.10`.
    const escaped = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const pattern = new RegExp(escaped.replace(/^\d/, "(?<!\\d)$&").replace(/\d$/, "$&(?!\\d)"));
    const fits = (text) => pattern.test(text.normalize().toLowerCase());
    const inText = folded.map((text) => pattern.test(text));
    const columns = [this.module, this.status, this.cause];
    const onSides = this.sides.map((side) => {
      const inFrame = side.code.map((code, frame) => inText[code] || fits(side.place(frame)));
      const inSite = side.sources.map((frame) => inFrame[frame] ?? 0);
      return (row) => side.has(row) && (inText[side.name[row]] || inSite[side.site[row]]);
    });
    const tests = [...columns.map((column) => (row) => inText[column[row]]), ...onSides];
    return (row) => tests.some((test) => test(row)) || inText[this.cause[this.repeats[row]]];
  }
}
