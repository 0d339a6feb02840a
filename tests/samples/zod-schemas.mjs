// Writes zod-schemas.json: what zod makes of its ordinary types, each with a value that fits.
// Run it beside an installed zod 4: node zod-schemas.mjs > zod-schemas.json
import { z } from "zod";

const [s, n] = [z.string(), z.number()];
const tree = z.object({ name: s, get children() { return z.array(tree).optional(); } });
const cat = z.object({ kind: z.literal("cat"), lives: z.int().optional() });
const dog = z.object({ kind: z.literal("dog"), name: s });
const id = "123e4567-e89b-42d3-a456-426614174000";
const cases = {
  string: [s.min(1).max(9).describe("Text"), "a"], regex: [s.regex(/^[a-z]+\d$/), "ab1"],
  affixes: [s.startsWith("a").endsWith("z"), "abz"], includes: [s.includes("b"), "abc"], lowercase: [s.lowercase(), "ab"],
  email: [z.email(), "ada@example.org"], url: [z.url(), "https://example.org/a"], uuid: [z.uuid(), id], guid: [z.guid(), id],
  datetime: [z.iso.datetime(), "2020-01-02T03:04:05Z"], date: [z.iso.date(), "2020-01-02"], time: [z.iso.time(), "03:04:05"],
  duration: [z.iso.duration(), "P1D"], ipv4: [z.ipv4(), "10.0.0.1"], ipv6: [z.ipv6(), "::1"], cidr: [z.cidrv4(), "10.0.0.0/8"],
  hostname: [z.hostname(), "example.org"], base64: [z.base64(), "YQ=="], ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  cuid2: [z.cuid2(), "abc123"], nanoid: [z.nanoid(), "V1StGXR8_Z5jdHi6B-myT"], e164: [z.e164(), "+14155550123"],
  template: [z.templateLiteral([n, "px"]), "12px"], number: [n.positive().lt(5), 1.5], int: [z.int(), -3],
  int32: [z.int32(), 3], float32: [z.float32(), 0.5], float64: [z.float64(), 0.5], multiple: [z.int().multipleOf(5), 10],
  boolean: [z.boolean().default(true), false], null: [z.null(), null], any: [z.any(), { a: [1] }], unknown: [z.unknown(), 1],
  literal: [z.literal("a"), "a"], literals: [z.literal(["a", 1]), 1], enum: [z.enum(["a", "b"]), "b"],
  nullable: [s.nullable(), null], nullish: [z.enum(["a"]).nullish(), "a"], union: [z.union([s, n]), 2],
  discriminated: [z.discriminatedUnion("kind", [cat, dog]), { kind: "dog", name: "Rex" }], xor: [z.xor([s, n]), "a"],
  intersection: [z.intersection(z.object({ a: s }), z.object({ b: n })), { a: "x", b: 1 }],
  array: [z.array(s).min(1).max(3), ["a"]], tuple: [z.tuple([s, n]), ["a", 1]], rest: [z.tuple([s], n), ["a", 1, 2]],
  record: [z.record(s, n), { a: 1 }], anyRecord: [z.record(s, z.unknown()), { a: [] }],
  enumRecord: [z.record(z.enum(["a", "b"]), n), { a: 1, b: 2 }], partialRecord: [z.partialRecord(z.enum(["a", "b"]), n), { b: 2 }],
  patternRecord: [z.record(s.regex(/^x/), n), { xy: 1 }], shortRecord: [z.record(s.min(1), n), { a: 1 }],
  loose: [z.looseObject({ a: s }), { a: "x", b: 1 }], catchall: [z.object({ a: s }).catchall(n), { a: "x", b: 1 }],
  empty: [z.object({}), {}], recursive: [tree, { name: "a", children: [{ name: "b" }] }], json: [z.json(), { a: [null] }],
  readonly: [z.array(n).readonly(), [1]],
};
const rows = Object.entries(cases).flatMap(([name, [type, value]]) => {
  const whole = z.object({ v: type });
  whole.parse({ v: value });
  const ways = [{}, { target: "draft-7", io: "input" }];
  return ways.map((way, k) => JSON.stringify([`${name} ${k}`, z.toJSONSchema(whole, way), { v: value }]));
});
console.log(`[\n${rows.join(",\n")}\n]`);
