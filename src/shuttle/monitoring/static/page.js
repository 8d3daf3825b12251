// Draws status.json. Names only ever become text nodes and titles, never markup.

const REFRESH_MS = 1000;
const STALE_MS = 5000;
const PATIENCE_MS = 15000;
const LANE_PIXELS = 20;
const HUES = 3;
const HEAVY = 2; // times the mean partition

// Elements

function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter((child) => child != null));
  return node;
}

function styled(node, style, title) {
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  if (title) node.title = title;
  return node;
}

// A column is [heading, a row's content, class].
function table(columns, rows, isChosen = () => false) {
  const cell = (tag, kind, content) => el(kind ? `${tag}.${kind}` : tag, ...[content].flat());
  const line = (row) => columns.map(([, content, kind]) => cell("td", kind, content(row)));
  return el(
    "table",
    el("thead", el("tr", ...columns.map(([heading, , kind]) => cell("th", kind, heading)))),
    el("tbody", ...rows.map((row) => el(isChosen(row) ? "tr.chosen" : "tr", ...line(row)))),
  );
}

// A keyboard can reach it, and then scroll it.
function scrolling(label, ...children) {
  const options = { tabIndex: 0, role: "region", ariaLabel: label };
  return Object.assign(el("div.scroll", ...children), options);
}

function facts(pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null);
  return el("dl", ...known.map(([name, value]) => el("div", el("dt", name), el("dd", ...[value].flat()))));
}

const link = (id, text = id) => Object.assign(el("a", text), { href: `#${id}` });

// Only what differs is replaced, so that selections, focus and tooltips outlive a refresh.
function update(old, fresh) {
  const children = [...fresh.childNodes];
  while (old.childNodes.length > children.length) old.lastChild.remove();
  children.forEach((child, index) => {
    const before = old.childNodes[index];
    if (before?.tagName && before.tagName === child.tagName) before.className = child.className;
    if (!before) old.append(child);
    else if (before.cloneNode().isEqualNode(child.cloneNode())) update(before, child);
    else before.replaceWith(child);
  });
}

function show(id, ...children) {
  const node = document.getElementById(id);
  const fresh = el("div", ...children);
  node.hidden = !fresh.hasChildNodes();
  update(node, fresh);
}

const quiet = (text) => el("span.quiet", text);
const state = (name, text = name) => el(`span.state.${name}`, text);
const meter = (share) => el("span.meter", styled(el("span"), { width: percent(share) }));

// Numbers

const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(2)}%`;
const rate = (bytes) => (bytes ? `${size(bytes)}/s` : "–");

function size(bytes) {
  const power = Math.floor(Math.log2(Math.max(bytes, 1)) / 10);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGTPE"[power - 1]}iB` : `${bytes} B`;
}

function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// In the reader's own zone, with the date unless that is today.
function clock(seconds) {
  if (seconds == null) return null;
  const time = new Date(seconds * 1000);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString("sv") : time.toLocaleString("sv");
}

// Jobs

function jobState(job) {
  if (job.waiting) return state("waiting", "waiting for a worker");
  return state(job.state === "succeeded" && job.error ? "incomplete" : job.state);
}

const wholeProgress = (job) => [meter(job.share_done), `${Math.floor(100 * job.share_done)}%`];
const timeLeft = (job) => (job.seconds_left == null ? null : `about ${duration(Math.ceil(job.seconds_left))}`);

function progress(stage) {
  if (stage.begun === false) return quiet("not begun");
  const share = stage.bytes ? stage.bytes_done / stage.bytes : stage.tasks_done / stage.tasks;
  return [meter(share || 0), `${count(stage.tasks_done)}/${count(stage.tasks)}`];
}

function jobsTable(status) {
  if (!status.master) return quiet("This scheduler is a standby. Jobs are on the master.");
  if (!status.jobs.length) return quiet("No job has run yet.");
  const current = ({ progress: stage }) =>
    stage && quiet(` ${count(stage.tasks_done)}/${count(stage.tasks)} in ${stage.stage}`);
  const columns = [
    ["Job", (job) => link(job.id)],
    ["State", jobState],
    ["Progress", (job) => [...wholeProgress(job), current(job)]],
    ["Left", (job) => timeLeft(job) ?? "–", "number"],
    ["Throughput", (job) => rate(job.bytes_per_second), "number"],
    ["Started", (job) => clock(job.started) ?? "–", "number"],
    ["Time", (job) => duration(job.seconds), "number"],
    ["Failed attempts", (job) => count(job.attempts.failed), "number"],
    ["Output", (job) => job.target, "long"],
  ];
  return scrolling("Jobs", table(columns, status.jobs, (job) => job.id === status.job?.id));
}

function jobDetails({ job, shuffles }, chosen) {
  if (!job) return chosen ? [quiet(`This scheduler knows no job ${chosen}.`)] : [];
  // Stages that only prepare or publish move no bytes, and stay grey.
  const working = job.stages.filter((stage) => stage.bytes).map(({ stage }) => stage);
  const hue = (name) => (working.includes(name) ? `hue-${working.indexOf(name) % HUES}` : "hue-none");
  const columns = [
    ["Stage", ({ stage }) => [el(`span.swatch.${hue(stage)}`), stage]],
    ["Tasks", progress],
    ["Bytes", (stage) => (stage.bytes ? size(stage.bytes_done) : "–"), "number"],
    ["Time", (stage) => (stage.begun ? duration(stage.seconds) : "–"), "number"],
    ["Throughput", (stage) => rate(stage.bytes_per_second), "number"],
  ];
  const stages = el("div", el("h3", "Stages"), scrolling("Stages", table(columns, job.stages)));
  const overview = facts({
    State: jobState(job),
    Progress: wholeProgress(job),
    Started: clock(job.started),
    Ended: clock(job.ended),
    Left: timeLeft(job),
    Throughput: rate(job.bytes_per_second),
  });
  return [
    el("h2", job.id, " ", quiet(`→ ${job.target}`)),
    overview,
    el("div", job.waiting && el("p.notice", job.waiting), job.error && el("p.error", job.error)),
    el("div", ...job.notes.map((note) => el("p.quiet", note))),
    el("h3", "Attempts"),
    legend(job),
    timeline(job, hue),
    el("div.pair", stages, el("div", el("h3", "Partitions"), ...skews(job, shuffles))),
    el("div", ...failures(job)),
  ];
}

function failures(job) {
  if (!job.failures.length) return [];
  const columns = [
    ["Task", ({ stage, task }) => `${stage} ${task}`],
    ["Attempt", ({ attempt }) => attempt],
    ["Worker", ({ worker }) => worker],
    ["Failed", ({ end }) => (job.started ? clock(job.started + end) : `after ${duration(end)}`)],
    ["Reason", ({ reason }) => reason, "text"],
  ];
  const rows = [table(columns, job.failures), more(job.attempts.failed, job.failures)];
  return [el("h3", "Failed attempts"), scrolling("Failed attempts", ...rows)];
}

function legend(job) {
  const live = job.timeline.flatMap((row) => row.bars).filter((bar) => bar.outcome === "running");
  const running = live.reduce((sum, bar) => sum + bar.attempts, 0);
  const entry = ([outcome, number]) =>
    el("span", el(`span.swatch.hue-0.${outcome}`), `${count(number)} ${outcome}`);
  return el("div.legend", ...Object.entries({ running, ...job.attempts }).map(entry));
}

function timeline(job, hue) {
  const ends = job.timeline.flatMap((row) => row.bars.map((bar) => bar.end));
  const span = Math.max(job.seconds, ...ends);
  const draw = (bar) => {
    const width = `calc(${percent((bar.end - bar.start) / span)} - 1px)`;
    const place = { left: percent(bar.start / span), width, "--lane": bar.lane };
    return styled(el(`div.bar.${bar.outcome}.${hue(bar.stage)}`), place, bar.title);
  };
  const rows = job.timeline.flatMap(({ worker, bars }) => {
    const height = `${LANE_PIXELS * (1 + Math.max(...bars.map((bar) => bar.lane)))}px`;
    return [el("div", worker), styled(el("div.track", ...bars.map(draw)), { height })];
  });
  const ticks = [0, 1, 2, 3, 4].map((quarter) => el("span", duration((span * quarter) / 4)));
  return el("div.timeline", ...rows, el("div"), el("div.axis", ...ticks));
}

// Partitions

function skews(job, shuffles) {
  // A stage that is still writing has its sizes so far in its open shuffle.
  const soFar = (stage) => shuffles.find(({ id }) => id === `${job.id}-${stage}`)?.skew;
  const charts = job.stages.flatMap(({ stage }) => {
    const skew = job.skew.find((each) => each.stage === stage) ?? soFar(stage);
    return skew?.bytes ? chart(stage, skew) : [];
  });
  return charts.length ? charts : [quiet("Nothing has been shuffled.")];
}

const ratio = (skew) => `${skew.ratio.toFixed(2)}×`;

function chart(title, skew, unit = size) {
  const sizes = `largest ${unit(skew.largest)}, ${ratio(skew)} the mean; median ${unit(skew.median)}`;
  const axis = el("div.axis", el("span", "0"), el("span", count(skew.partitions - 1)));
  return [el("p", `${title}: `, quiet(sizes)), peaks(skew, "div.peaks", unit), axis];
}

function peaks(skew, name, unit = size) {
  const draw = (bytes, index) => {
    const first = index * skew.group;
    const last = Math.min(first + skew.group, skew.partitions) - 1;
    const which = last > first ? `the largest of ${first} to ${last}` : `partition ${first}`;
    const node = el(bytes > (HEAVY * skew.bytes) / skew.partitions ? "span.heavy" : "span");
    return styled(node, { height: percent(bytes / (skew.largest || 1)) }, `${which}: ${unit(bytes)}`);
  };
  return el(name, ...skew.peaks.map(draw));
}

// The shuffles of DataFrames, bags and arrays

const mapsDone = (it) => progress({ tasks_done: it.committed, tasks: it.maps });
const reducersDone = (it) => progress({ tasks_done: it.reducers_done, tasks: it.reducers });

function operationsTable({ operations, operation, operations_known: known }) {
  if (!operations.length) return [];
  const evened = ({ skew, rows_read: read }) => (read ? `${ratio(skew)} → ${ratio(read)}` : ratio(skew));
  const remedy = ({ remedies: [first, ...rest] }) =>
    first ? [first, rest.length ? quiet(` And ${count(rest.length)} more.`) : null] : "–";
  const columns = [
    ["Operation", (it) => link(it.id, it.operation), "long"],
    ["State", (it) => state(it.state)],
    ["Maps", mapsDone],
    ["Reducers", reducersDone],
    ["Bytes", ({ skew }) => size(skew.bytes), "number"],
    ["Started", (it) => clock(it.started), "number"],
    ["Time", (it) => duration(it.seconds), "number"],
    ["Largest to mean", evened, "number"],
    ["What was done", remedy, "long"],
  ];
  const rows = [table(columns, operations, (it) => it.id === operation?.id), more(known, operations)];
  return [el("h2", "DataFrame and array shuffles"), scrolling("DataFrame and array shuffles", ...rows)];
}

function operationDetails({ operation: it }, chosen) {
  if (!it) return chosen ? [quiet(`This scheduler knows no shuffle ${chosen}.`)] : [];
  const nothing = it.skew.ratio > HEAVY ? "Nothing: each reducer reads its own partition." : "Nothing.";
  const remedies = it.remedies.length ? it.remedies : [it.state === "running" ? "Nothing yet." : nothing];
  const rows = (number) => plural(number, "row");
  return [
    el("h2", it.operation, " ", quiet(it.id)),
    facts({
      State: state(it.state),
      Maps: mapsDone(it),
      Reducers: reducersDone(it),
      Started: clock(it.started),
      Ended: clock(it.ended),
    }),
    el("div", it.error && el("p.error", it.error)),
    el(
      "div.pair",
      el("div", ...chart("As the maps wrote it", it.skew)),
      it.rows_read && el("div", ...chart("As the reducers read it", it.rows_read, rows)),
    ),
    el("h3", "What was done about skew"),
    el("ul", ...remedies.map((remedy) => el("li", remedy))),
  ];
}

function shufflesTable(status) {
  const others = status.shuffles.filter((shuffle) => !shuffle.operation);
  if (!others.length) return [];
  const maps = ({ committed, maps }) =>
    maps ? progress({ tasks_done: committed, tasks: maps }) : count(committed);
  const columns = [
    ["Shuffle", (shuffle) => shuffle.id, "long"],
    ["Maps", maps],
    ["Bytes", ({ skew }) => (skew ? size(skew.bytes) : "–"), "number"],
    ["Partitions", ({ skew }) => (skew ? count(skew.partitions) : "–"), "number"],
    ["Largest to mean", ({ skew }) => (skew ? ratio(skew) : "–"), "number"],
    ["Sizes", ({ skew }) => (skew ? peaks(skew, "span.peaks.small") : "–")],
  ];
  const isCut = others.length === status.shuffles.length;
  const rows = [table(columns, others), isCut ? more(status.shuffles_open, others) : null];
  return [el("h2", "Open shuffles"), scrolling("Open shuffles", ...rows)];
}

const more = (all, shown) =>
  all > shown.length ? el("p.quiet", `and ${count(all - shown.length)} more`) : null;

// Workers

const workerCount = (status) => Object.values(status.worker_states).reduce((a, b) => a + b);

const workerName = ({ address, name = address }) => [address, name === address ? null : quiet(` ${name}`)];

function unwellTable({ workers, lost_workers: lost }) {
  const rows = [
    ...workers.filter((worker) => ["failing", "silent"].includes(worker.state)),
    ...lost.map(({ address, time }) => ({ address, state: "lost", problem: `It left at ${clock(time)}.` })),
  ];
  const columns = [
    ["Worker", workerName],
    ["Health", (worker) => state(worker.state)],
    ["Why", (worker) => worker.problem ?? "It sends no heartbeat.", "text"],
  ];
  const title = "Workers that need attention";
  return rows.length ? [el("h2", title), scrolling(title, table(columns, rows))] : [];
}

function workersTable(status) {
  if (!status.workers.length) return [quiet("No worker has joined.")];
  const counter = (name, format) => (worker) => format(worker.counters[name] ?? 0);
  const columns = [
    ["Worker", workerName],
    ["Health", (worker) => state(worker.state)],
    ["Weight", (worker) => String(worker.weight), "number"],
    ["Buffer", (worker) => [meter(worker.buffer_share), counter("bytes_buffered", size)(worker)]],
    ["Round trip", ({ round_trip_seconds: trip }) => (trip ? duration(trip) : "–"), "number"],
    ["Pushed", counter("bytes_pushed", size), "number"],
    ["Written", counter("bytes_written", size), "number"],
    ["Read", counter("bytes_read", size), "number"],
    ["Failovers", counter("failovers", count), "number"],
  ];
  return [scrolling("Workers", table(columns, status.workers), more(workerCount(status), status.workers))];
}

// The whole page

function summary(status) {
  if (status.isOld) return `${status.scheduler} · last heard at ${clock(status.time)}`;
  const running = status.jobs.filter((job) => job.state === "running").length;
  const workers = `${count(status.worker_states.healthy)} of ${plural(workerCount(status), "worker")}`;
  return `${status.scheduler} · ${workers} healthy · ${plural(running, "job")} running`;
}

// What is still true of a status once its scheduler has stopped answering.
function outdated(status) {
  const unknown = { state: "unknown", waiting: null, seconds_left: null, bytes_per_second: 0 };
  const past = (it) => (it?.state === "running" ? { ...it, ...unknown } : it);
  const ended = (rows) =>
    rows
      .map((row) => ({ ...row, bars: row.bars.filter((bar) => bar.outcome !== "running") }))
      .filter((row) => row.bars.length);
  const worker = (it) => (["failing", "silent"].includes(it.state) ? it : { ...it, state: "unknown" });
  return {
    ...status,
    isOld: true,
    workers: status.workers.map(worker),
    jobs: status.jobs.map(past),
    job: status.job && { ...past(status.job), timeline: ended(status.job.timeline) },
    operations: status.operations.map(past),
    operation: past(status.operation),
  };
}

function draw(status, chosen) {
  const home = { href: status.dashboard ?? "", hidden: !status.dashboard };
  Object.assign(document.getElementById("dashboard"), home);
  show("summary", summary(status));
  show("unwell", ...unwellTable(status));
  show("jobs", jobsTable(status));
  show("job", ...jobDetails(status, chosen.job));
  show("operations", ...operationsTable(status));
  show("operation", ...operationDetails(status, chosen.operation));
  show("shuffles", ...shufflesTable(status));
  show("workers", ...workersTable(status));
}

const nothingIn = (milliseconds) => `nothing in ${milliseconds / 1000} s`;

async function ask(chosen) {
  const url = `shuttle/status.json?${new URLSearchParams(chosen)}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.status === 403) throw new Error((await response.json()).error);
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

let timer;
let latest = 0;
let known; // the last answer, and what it was asked

function showTrouble(why) {
  document.body.classList.toggle("stale", Boolean(why));
  document.title = why ? "No answer – shuttle" : "shuttle";
  show("trouble", why ? `The scheduler does not answer (${why}). Trying again.` : null);
  if (known) draw(why ? outdated(known.status) : known.status, known.chosen);
}

async function refresh() {
  clearTimeout(timer);
  timer = setTimeout(showTrouble, STALE_MS, nothingIn(STALE_MS));
  const turn = ++latest;
  const id = location.hash.slice(1);
  const chosen = { [id.startsWith("graph-") ? "operation" : "job"]: id };
  const status = await ask(chosen).catch((error) => error);
  if (turn !== latest) return;
  clearTimeout(timer);
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
  const failed = status instanceof Error;
  if (!failed) known = { status, chosen };
  const why = status.name === "TimeoutError" ? nothingIn(PATIENCE_MS) : status.message;
  showTrouble(failed ? why : null);
}

addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", refresh);
refresh();
