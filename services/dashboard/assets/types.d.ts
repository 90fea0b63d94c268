// What the API sends. Every string is already escaped; times and durations are in milliseconds.

export interface Page<Item> {
  items: Item[];
  /** Empty on the last page. */
  next: string;
}

export interface Status {
  deployment: string;
  posture: string;
  version: string;
  operator: string;
  canDecide: boolean;
  runtime: string | null;
  services: { name: string; ready: boolean; problem: string }[];
}

export interface Session {
  id: string;
  group: string;
  state: string;
  runtime: string;
  workspace: string;
  image: string;
  limits: string | null;
  createdBy: string;
  created: number;
  stopped: number | null;
  stopReason: string;
  program: string;
  exitCode: number | null;
}

export interface Grant {
  id: string;
  change: string;
  group: string;
  session: string | null;
  text: string;
  budget: { session: number; day: number } | null;
  state: string;
  usesLeft: number | null;
}

export interface Usage {
  session: string;
  group: string;
  model: string;
  requests: number;
  input: number;
  output: number;
}

export interface Line {
  adds: boolean;
  text: string;
}

export interface Diff {
  id: string;
  group: string;
  lines: Line[];
  warnings: string[];
}

export interface Progress {
  state: string;
  approvedBy: string[];
  quorum: number;
  requestCount: number;
  expires: number | null;
  decidedBy: string;
  decided: number | null;
}

export interface Change {
  id: string;
  group: string;
  requester: { kind: "operator" | "agent" | "refusal"; name: string };
  created: number;
  headline: Line;
  lineCount: number;
  progress: Progress;
}

export interface ChangeInFull {
  change: Change;
  diff: Diff;
  reason: string;
  narrows: string | null;
  narrowable: { uses: boolean; time: boolean; session: boolean };
  document: string[];
}

export interface AuditRecord {
  sequence: number;
  time: number;
  kind: string;
  service: string;
  operator: string;
  group: string;
  session: string;
  details: Record<string, string>;
  trace: string;
  hash: string;
}

export interface Chain {
  intact: boolean;
  first: number;
  last: number;
  head: string;
  firstBad: number;
  problem: string;
}

export interface Activity {
  time: number;
  allowed: number;
  blocked: number;
  input: number;
  output: number;
}

export interface Trace {
  id: string;
  name: string;
  start: number;
  duration: number;
  spanCount: number;
  services: string[];
  failed: boolean;
  session: string;
}

export interface Span {
  id: string;
  parent: string;
  service: string;
  name: string;
  attributes: Record<string, string>;
  start: number;
  duration: number;
  failed: boolean;
}

export interface Reads {
  status: Status;
  sessions: Page<Session>;
  "sessions/:id": Session;
  grants: Grant[];
  usage: Usage[];
  changes: Page<Change>;
  "changes/:id": ChangeInFull;
  "changes/:id/requests": AuditRecord[];
  records: Page<AuditRecord>;
  "records/newest": number;
  "records/verify": Chain;
  activity: Activity[];
  traces: Page<Trace>;
  "traces/:id": Span[];
}

export interface Decisions {
  "changes/:id/review": Diff;
  "changes/:id/approve": Progress;
  "changes/:id/reject": object;
  "grants/:id/revoke": object;
  "sessions/:id/stop": object;
}

/** Values that are empty, false or undefined are left out of a URL. */
export type Params = Record<string, string | number | boolean | undefined>;

/** Anything that `h` takes as a child. A string becomes a text node. */
export type Child = Node | string | false | null | undefined | Child[];
