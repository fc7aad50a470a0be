"""Keys that OpenClaw has and Turnkeeper does not act on, so that they are not taken for typos."""

from turnkeeper.config import schema

_KEYS: dict[type[schema.Section], str] = {
    schema.Config: """
        accessGroups acp approvals attachments audio audit auth bindings broadcast browser
        canvasHost channels cli cloudWorkers commitments crestodian desktop diagnostics
        discovery hooks logging marketplaces media nodeHost plugins proxy security skills
        surfaces talk telemetry transcripts tts tui ui update web worktreeAcceleration
        worktreeRoot""",
    schema.AgentConfig: """
        agentDir authInheritance blockStreamingBreak blockStreamingChunk blockStreamingCoalesce
        blockStreamingDefault bootstrapPromptTruncationWarning cliBackends contextLimits cwd
        decisionModel description elevatedDefault embeddedAgent envelopeElapsed
        envelopeTimestamp envelopeTimezone experimental fastModeDefault groupChat humanDelay
        identity imageGenerationModel imageMaxDimensionPx imageModel imageQuality
        mediaGenerationAutoProviderFallback mediaMaxMb mediaModels memory memorySearch
        modelPolicy modelSelectionScope musicGenerationModel pdfMaxBytesMb pdfMaxMb pdfMaxPages
        pdfModel promptOverlays reasoningDefault repoRoot runRetries runtime sessionStore
        silentReply skills skillsLimits skipBootstrap skipOptionalBootstrapFiles startupContext
        subagents systemAgent thinkingDefault timeFormat toolProgressDetail tts
        typingIntervalSeconds typingMode utilityModel videoGenerationModel voiceModel""",
    schema.CompactionConfig: "postIndexSync thinkingLevel",
    schema.HeartbeatConfig: """
        ackMaxChars agentId directPolicy includeReasoning includeSystemPromptSection
        isolatedSession lightContext session skipWhenBusy suppressToolErrorWarnings
        timeoutSeconds""",
    schema.SandboxConfig: """
        backend browser docker mode prune scope sessionToolsVisibility ssh workspaceRoot""",
    schema.ModelOptions: "agentRuntime codeMode pickerRuntimes streaming",
    schema.Params: """
        anthropicBeta cacheControlTtl cachedContent context1m fastMode frequencyPenalty keep_alive
        num_ctx openaiWsWarmup parallel_tool_calls parallelToolCalls presencePenalty
        responsesCompactThreshold responsesServerCompaction seed service_tier serviceTier stop
        streaming textVerbosity tool_stream top_k transport""",
    schema.ModelsConfig: "catalogRefresh mode pricing",
    schema.ProviderConfig: "agentRuntime injectNumCtxForOpenAICompat localService region request",
    schema.ModelConfig: "agentRuntime baseUrl headers mediaInput metadataSource thinkingLevelMap",
    schema.Prices: "tieredPricing",
    schema.Compat: """
        codeMode nativeWebSearchTool openRouterRouting requiresOpenAiAnthropicToolPayload
        sendSessionAffinityHeaders sendSessionIdHeader supportsEagerToolInputStreaming
        supportsInstructions supportsLongCacheRetention supportsResponsesContinuation
        toolCallArgumentsEncoding vercelGatewayRouting visibleReasoningDetailTypes zaiToolStream""",
    schema.SessionConfig: """
        agentToAgent groupScope notifyOnCreate parentForkMaxTokens resetTriggers sharing
        threadBindings typingIntervalSeconds typingMode""",
    schema.MaintenanceConfig: "archiveDashboardAfter coldStorage preserveRecent rotateBytes",
    schema.GatewayConfig: """
        allowRealIpFallback channelHealthCheckMinutes channelMaxRestartsPerHour
        channelStaleEventThresholdMinutes cliAgents handshakeTimeoutMs mode nodes portals
        publicOrigin push reload remote roles tailscale terminal tls tools""",
    schema.HttpConfig: "securityHeaders",
    schema.HttpEndpoints: "responses",
    schema.HttpEndpoint: "images maxBodyBytes maxImageParts maxTotalImageBytes",
    schema.GatewayAuth: "allowTailscale identityScopes trustedProxy",
    schema.ControlUi: """
        allowExternalEmbedUrls allowInsecureAuth automaticallyFetchFavicons basePath
        chatMessageMaxWidth communityInvite dangerouslyAllowHostHeaderOriginFallback
        dangerouslyDisableDeviceAuth embedSandbox environment experimental github root
        sessionObserver""",
    schema.ToolPolicy: """
        agentToAgent byProvider codeMode elevated exec experimental fs github links
        loopDetection media message profile sandbox sessions sessions_spawn subagents swarm
        toolsBySender toolSearch updatePlan web""",
    schema.McpConfig: "sessionIdleTtlMs",
    schema.McpServer: "codex oauth",
    schema.MemoryConfig: "backend citations qmd search",
    schema.CommandsConfig: """
        bash bashForegroundMs config debug mcp native nativeSkills ownerDisplay
        ownerDisplaySecret plugins restart useAccessGroups""",
    schema.MessagesConfig: """
        ackReaction ackReactionScope groupChat inbound messagePrefix removeAckAfterReply
        responsePrefix responseUsage statusReactions suppressToolErrors tts usageTemplate
        visibleReplies""",
    schema.QueueConfig: "debounceMsByChannel drop",
    schema.CronConfig: """
        failureAlert failureDestination maxConcurrentRuns retry skipMissedJobs store triggers
        webhook webhookSsrfPolicy webhookToken""",
}


def foreign_keys(section: type[schema.Section]) -> list[str]:
    return _KEYS.get(section, "").split()
