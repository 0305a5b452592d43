import process from "node:process";

export default {
  esbuild: { jsx: "automatic" },
  server: { proxy: { "/ai-sdk": { target: process.env.THREADLINE_URL ?? "http://127.0.0.1:8440" } } },
};
