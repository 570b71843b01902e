// The workloads of __init__.py on Cordis: node --expose-gc cordis.mjs WORKLOAD COUNT WIDTH,
// from the folder that Cordis is installed in.
import { createRequire } from 'node:module'
import { pathToFileURL } from 'node:url'

const entry = createRequire(`${process.cwd()}/`).resolve('@deepseek-ai/cordis')
const { Context } = await import(pathToFileURL(entry))

let hits = 0
const hit = () => { hits++ }
const innermost = async () => { hits++ }

const observer = (ctx) => {
  hit()
  ctx.on('ping', () => { hits++ })
  return () => hit()
}
const wrapper = (ctx) => {
  ctx.on('ask', async (event, next) => { hit(); return await next() })
}
const provider = (ctx) => { ctx.provide('store', {}) }
const dependent = { inject: ['store'], apply: () => { hit(); return () => hit() } }

// Each sets up, and returns the part to measure.
const workloads = {
  async emit(root, count, width) {
    for (let i = 0; i < width; i++) await root.plugin(observer)
    return () => {
      for (let i = 0; i < count; i++) root.emit('ping', i)
    }
  },
  async waterfall(root, count, width) {
    for (let i = 0; i < width; i++) await root.plugin(wrapper)
    return async () => {
      for (let i = 0; i < count; i++) await root.waterfall('ask', i, innermost)
    }
  },
  load: (root, count) => async () => {
    for (let i = 0; i < count; i++) await (await root.plugin(observer)).dispose()
    root.emit('ping', 0)
  },
  async swap(root, count, width) {
    let fiber = await root.plugin(provider)
    const dependents = []
    for (let i = 0; i < width; i++) dependents.push(await root.plugin(dependent))
    return async () => {
      for (let i = 0; i < count; i++) {
        await fiber.dispose()
        fiber = await root.plugin(provider)
        for (const each of dependents) await each.await()
      }
    }
  },
  memory: (root, count) => async () => {
    for (let i = 0; i < count; i++) await root.plugin(observer)
    root.emit('ping', 0)
  },
}

const roots = [] // kept, so that the memory of one pass is not freed during the next

async function measure(name, count, width) {
  roots.push(new Context())
  const work = await workloads[name](roots.at(-1), count, width)
  gc()
  hits = 0
  const heap = process.memoryUsage().heapUsed, cpu = process.cpuUsage(), start = performance.now()
  await work()
  const { user, system } = process.cpuUsage(cpu), wall = (performance.now() - start) / 1e3
  gc()
  return { cpu: (user + system) / 1e6, wall, hits, heap: process.memoryUsage().heapUsed - heap }
}

const [name, count, width] = process.argv.slice(2)
await measure(name, +count, +width) // a whole pass, for the JIT
console.log(JSON.stringify(await measure(name, +count, +width)))
