// Read plain golden checkpoints with zarrita, a Zarr reader in JavaScript, and compare them with the expected values.
//
//   npm install --prefix FOLDER zarrita
//   node spec/conformance/zarrita.mjs FOLDER example names zstd
import { readFile } from "node:fs/promises";
import { resolve } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";

const [folder, ...cases] = process.argv.slice(2);
const golden = fileURLToPath(new URL("golden", import.meta.url));
const json = async (file) => JSON.parse(await readFile(resolve(golden, file), "utf8"));

// A bare import would look for the package beside this script, not in FOLDER.
async function load(name, entry) {
  const home = resolve(folder, "node_modules", name);
  const { exports } = await json(resolve(home, "package.json"));
  return import(pathToFileURL(resolve(home, exports[entry].import)));
}
const zarr = await load("zarrita", ".");
const { default: FileSystemStore } = await load("@zarrita/storage", "./fs");

for (const name of cases) {
  const [manifest, expected] = await Promise.all([json(`${name}/manifest.json`), json(`${name}.json`)]);
  const root = zarr.root(new FileSystemStore(resolve(golden, name, manifest.root)));
  for (const [tensor, wanted] of Object.entries(expected.tensors)) {
    const array = await zarr.open.v3(root.resolve(manifest.tensors[tensor].path), { kind: "array" });
    const found = { dtype: array.dtype, shape: array.shape, data: "" };
    if (!array.shape.includes(0)) {
      const { data } = array.shape.length ? await zarr.get(array) : await array.getChunk([]);
      found.data = Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("hex");
    }
    const isRight = JSON.stringify(found) === JSON.stringify(wanted);
    console.log(isRight ? "ok" : "FAIL", name, JSON.stringify(tensor));
    if (!isRight) process.exitCode = 1;
  }
}
